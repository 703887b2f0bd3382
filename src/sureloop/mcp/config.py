"""The `mcpServers` file that desktop assistants and editors share."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import json5
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from sureloop import Approval
from sureloop.errors import UsageError, log
from sureloop.mcp.toolset import Server

MAX_FILE_BYTES = 10_000_000
MAX_COMMENTED_CHARS = 200_000  # The parser for comments is far slower than the one for plain JSON.

_EXAMPLE = '{"mcpServers": {"git": {"command": "mcp-server-git"}}}'
_OPTIONS_EXAMPLE = (
    '"approval": {"quorum": 2, "editable": ["cents"], "standing": false}, for the server '
    'or inside "toolOptions": {"TOOL": {...}}'
)
_VARIABLE = re.compile(r"\$\{(?:env:)?([^${}:]+(?::\w+)?)(?::-([^${}]*))?\}")


def _expand(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1]) or match[2]
        if found is None:
            raise ValueError(f"the environment variable {match[1]} is not set, or is empty. Set it")
        return found

    return _VARIABLE.sub(value, text)


_Text = Annotated[str, AfterValidator(_expand)]


class _Approval(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt quorum must not pass as 1.

    quorum: int = Field(1, ge=1)
    editable: list[str] = []
    standing: bool = False


class _ToolOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    approval: _Approval | None = None
    untrusted: bool | None = None


class _Entry(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, allow_inf_nan=False)

    type: str = Field("", validation_alias=AliasChoices("type", "transport"))
    description: str = ""
    disabled: bool = False
    command: _Text = ""
    args: list[_Text] = []
    env: dict[str, _Text] = {}
    cwd: _Text = ""
    url: _Text = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, _Text] = {}
    allow: list[str] | None = None
    reads: list[str] = []
    untrusted: bool = False
    approval: _Approval | None = None
    tool_options: dict[str, _ToolOptions] = Field({}, validation_alias="toolOptions")
    # Not "timeout", which is seconds to some programs and milliseconds to others.
    seconds: float = Field(30, gt=0, validation_alias="timeoutSeconds")


def from_file(path: str | os.PathLike[str]) -> list[Server]:
    """The servers of an `mcpServers` file, for `tools=[...]`. None is started yet."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError('from_file takes a path, as in from_file("mcp.json").')
    file = Path(os.path.expanduser(path)).absolute()
    try:
        servers = [_server(name, entry, file) for name, entry in _entries(file).items()]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    if not any(servers):
        raise UsageError(f"{path}: it has no server that is enabled. Add one, as in {_EXAMPLE}.")
    return [server for server in servers if server]


def _entries(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"it is over {MAX_FILE_BYTES:,} bytes. Keep only its mcpServers.")
        top = _parse(data)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Check the path.") from None
    except (ValueError, RecursionError):
        raise UsageError("it cannot be read. Save it as plain JSON, in UTF-8.") from None
    if isinstance(top, dict) and isinstance(top.get("mcp"), dict):  # An editor's settings.json.
        top = top["mcp"] | top
    entries = top.get("mcpServers", top.get("servers")) if isinstance(top, dict) else None
    if not isinstance(entries, dict):
        raise UsageError(f'it has no "mcpServers" object. Write it as {_EXAMPLE}.')
    return entries


def _parse(data: bytes) -> Any:
    """JSON, in which editors also allow comments and trailing commas."""
    try:
        return json.loads(data, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        text, line, column = error.doc, error.lineno, error.colno
    advice = f"Over {MAX_COMMENTED_CHARS:,} characters, a file can have no comments."
    if len(text) <= MAX_COMMENTED_CHARS:
        advice = "Check the commas and brackets there, and use straight double quotes."
        try:
            return json5.loads(text, object_pairs_hook=_object)
        except ValueError as error:
            if place := re.search(r":(\d+) .* column (\d+)", str(error), re.DOTALL):
                line, column = map(int, place.groups())
    raise UsageError(f"it is not JSON, near line {line}, column {column}. {advice}")


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise UsageError(f"{name!r} is given twice. Remove or rename one.")
        fields[name] = value
    return fields


def _server(name: str, given: Any, file: Path) -> Server | None:
    owner = f"server {name!r}"
    if not isinstance(given, dict):
        raise UsageError(f"{owner} must be an object, as in {_EXAMPLE}.")
    if given.get("disabled") is True:  # Its variables need not be set.
        return None
    try:
        entry = _Entry.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]  # Without the value, which may be a key.
        where, why = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] in ("extra_forbidden", "model_type"):
            why = f"this is not a known setting. Write {_OPTIONS_EXAMPLE}"
        raise UsageError(f"{owner}, {where}: {why}.") from None
    if entry.disabled:
        return None
    if entry.type.strip().lower() == "sse":
        raise UsageError(f"{owner} uses the old SSE transport. Give its streamable HTTP URL.")
    if bool(entry.command) == bool(entry.url):
        raise UsageError(f'{owner} needs either a "command" or a "url".')
    if entry.url and not entry.url.lower().startswith(("http://", "https://")):
        raise UsageError(f"{owner}: its url must start with http:// or https://.")
    if "gateway" in entry.args and any(_is_path_to(file, arg) for arg in entry.args):
        raise UsageError(
            f"{owner} is the gateway to this very file, and would start itself without end. "
            "Move the other servers to a file of their own."
        )
    if misplaced := _Approval.model_fields.keys() & given.keys():
        raise UsageError(f"{owner}: move {min(misplaced)!r}, as in {_OPTIONS_EXAMPLE}.")
    if ignored := [key for key, value in (entry.model_extra or {}).items() if value]:
        log.warning('MCP %s: %s ignored. "allow" and "reads" choose its tools.', owner, ignored)
    return Server(
        name,
        entry.url or [os.path.expanduser(entry.command), *entry.args],
        reads=entry.reads,
        allow=entry.allow,
        env=entry.env if entry.command else None,
        # Relative to the file, so that a write approved from elsewhere goes to the same place.
        cwd=file.parent / os.path.expanduser(entry.cwd) if entry.command else None,
        headers=entry.headers,
        timeout=entry.seconds,
        untrusted=entry.untrusted,
        approval=Approval(**entry.approval.model_dump()) if entry.approval else None,
        options={tool: _options(own, entry) for tool, own in entry.tool_options.items()},
    )


def _is_path_to(file: Path, argument: str) -> bool:
    with suppress(OSError, ValueError):
        return file.samefile(file.parent / os.path.expanduser(argument))
    return False


def _options(own: _ToolOptions, entry: _Entry) -> dict[str, Any]:
    """One tool's options. Its approval inherits the server's quorum and standing."""
    options = own.model_dump(exclude_none=True)
    if own.approval:
        shared = entry.approval.model_dump(exclude={"editable"}) if entry.approval else {}
        options["approval"] = Approval(**shared | own.approval.model_dump(exclude_unset=True))
    return options
