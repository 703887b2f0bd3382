"""What a server's tool returned, as text, data and files."""

import base64
import json
import posixpath
from contextlib import suppress
from typing import Any

from mcp import types

from sureloop import File
from sureloop.errors import UsageError
from sureloop.text import clean, shorten


def value_of(result: types.CallToolResult) -> Any:
    """The text, the structured content or the files. Where there are several, all of them."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    files = [part for part in parts if isinstance(part, File)]
    text, data = "\n".join(texts), result.structured_content
    if data == {"result": text}:  # How Python servers wrap a plain string.
        data = None
    if data is not None and _only_repeats(texts, data):
        text = ""
    found = {"text": text or None, "data": data, "files": files or None}
    found = {name: value for name, value in found.items() if value is not None}
    return found if len(found) > 1 else next(iter(found.values()), "")


def error_text(result: types.CallToolResult) -> str:
    """What a result that is an error says."""
    parts = [_part(block) for block in result.content]
    texts = [each if isinstance(each, str) else each.text if each.is_text else "" for each in parts]
    return "\n".join(filter(None, texts)) or json.dumps(result.structured_content or "no reason")


def input_request_text(request: types.InputRequiredResult) -> str:
    """Why a call that the server answered with a request for input cannot be completed."""
    asked = [
        getattr(each.params, "message", "") for each in (request.input_requests or {}).values()
    ]
    questions = shorten(" ".join(filter(None, asked)), 2000)
    text = "The server asked for more input before it would finish, which is not supported."
    return f"{text} It asked: {questions}" if questions else text


def _only_repeats(texts: list[str], data: Any) -> bool:
    """Whether the text is the same data again, which servers send for older clients."""
    values = [_parsed(text) for text in texts]
    inner = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    return values in ([data], [inner], inner) or texts == inner


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _part(block: types.ContentBlock) -> str | File:
    """One block as text or a file. A note stands for one that models cannot read."""
    try:
        match block:
            case types.TextContent():
                return block.text
            case types.ResourceLink():
                return f"[link to {block.name}: {block.uri}]"
            case types.ImageContent():
                return File(base64.b64decode(block.data), block.mime_type, "image")
            case types.EmbeddedResource():
                return _resource(block.resource)
    except UsageError as error:
        return f"[{block.type} left out: {error}]"
    except ValueError:
        return f"[{block.type} left out: its data is not base64]"
    return f"[{block.type} left out: only text, images and PDFs are passed on]"


def _resource(resource: types.TextResourceContents | types.BlobResourceContents) -> File:
    name = posixpath.basename(resource.uri.partition("?")[0].rstrip("/")) or "resource"
    media_type = resource.mime_type or "application/octet-stream"
    if isinstance(resource, types.BlobResourceContents):
        return File(base64.b64decode(resource.blob), media_type, name)
    media_type = media_type if media_type.startswith("text/") else "text/plain"
    return File(clean(resource.text).encode(), media_type, name)
