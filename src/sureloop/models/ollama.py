"""Ollama's own API, the only one through which it can be told never to cut a prompt."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sureloop.concurrency import run_sync
from sureloop.errors import ModelError
from sureloop.files import File
from sureloop.messages import Reply, Results
from sureloop.models.base import Request
from sureloop.models.chat import ChatCompletions, ChatReader
from sureloop.models.faults import Fault, from_error, unreadable
from sureloop.models.schemas import as_sent
from sureloop.models.timeout import Timeout
from sureloop.models.wire import EMPTY, ReplyReader, count, items
from sureloop.models.writer import as_base64, media_of
from sureloop.text import dumps, loads

# The window to ask for when the server's default is too small. A larger one takes more memory.
GROWN_CONTEXT_TOKENS = 32_768
SMALLEST_DEFAULT_TOKENS = 4096
_OPTIONS = {
    "max_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
    **{name: name for name in ("temperature", "top_p", "seed", "stop")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
}


@dataclass(frozen=True)
class _Facts:
    """What Ollama says of a model."""

    context_tokens: int
    is_chosen: bool  # The window is the Modelfile's, and so it applies without being asked for.
    reads_images: bool


class _Reader(ChatReader):
    """Reads each of Ollama's events as the Chat Completions chunk that says the same."""

    def whole(self, body: Any) -> None:
        self.event(body)
        self.end_of_stream(False)

    def event(self, event: Any) -> None:
        if event.get("error"):
            raise from_error(event)
        message = event["message"]
        delta = {"content": message.get("content"), "reasoning": message.get("thinking")}
        calls = enumerate(message.get("tool_calls") or (), len(self._calls))
        delta["tool_calls"] = [call | {"index": index} for index, call in calls]
        reason = usage = None
        if event.get("done"):
            self.ended, reason = True, event.get("done_reason") or "stop"
            usage = {
                "prompt_tokens": count(event, "prompt_eval_count"),
                "completion_tokens": count(event, "eval_count"),
            }
        super().event({"choices": [{"delta": delta, "finish_reason": reason}], "usage": usage})


class Ollama(ChatCompletions):
    """A model on Ollama. `Hosted` lists the options, and `context_tokens` sets `num_ctx`.

    A server that does not answer as Ollama, such as a proxy, is asked in Chat Completions.
    """

    protocol = "ollama"
    _reader = _Reader
    _default_provider = "ollama"

    def __init__(self, model: str, *args: Any, **options: Any) -> None:
        options = {"provider": "ollama"} | options
        self._compatible = ChatCompletions(model, *args, **options)
        self._asked = False
        self._facts: _Facts | None = None
        super().__init__(model, *args, **options)

    async def reply(self, request: Request) -> Reply:
        if not self._asked:
            await self._ask_server()
        if self._asked and not self._facts:
            self._compatible.tool_mode = self.tool_mode
            reply = await self._compatible.reply(request)
            self.tool_mode = self._compatible.tool_mode
            return reply
        # Ollama drops an image that the model cannot read, and answers as if there were none.
        sees = not self._facts or self._facts.reads_images
        if files := [file for file in media_of(request.messages) if not (file.is_image and sees)]:
            raise unreadable(self.name, files, "Ollama has no way to show it this file")
        return await super().reply(request)

    async def _ask_server(self) -> None:
        """Learn once whether this is Ollama. A failure is left for the request itself to report."""
        headers, timeout = await self._authorize(), Timeout(self._timeout.connect, total=10)
        with contextlib.suppress(Fault):
            version = self._endpoint(lambda base: _api(base, "version"), timeout)
            if "version" in await version.fetch(headers):
                show = self._endpoint(lambda base: _api(base, "show"), timeout)
                if not (shown := await show.fetch(headers, {"model": self.model})):
                    return  # The model may be pulled later.
                self._facts = _facts_from(shown)
            self._asked = True

    def _known_context_tokens(self) -> int | None:
        if chosen := self._options().get("num_ctx"):
            return int(chosen)
        if not self._asked:
            with contextlib.suppress(ModelError):
                run_sync(self._ask_server())
        return self._facts.context_tokens if self._facts else None

    def _check(self, reader: ReplyReader) -> None:
        """Ollama gives one reason both for the output limit and for a window that is full."""
        options, facts, usage = self._options(), self._facts, reader.usage
        window = facts.context_tokens if facts and facts.is_chosen else SMALLEST_DEFAULT_TOKENS
        is_full = usage.tokens >= options.get("num_ctx", window) - 1
        if reader.problem and is_full and usage.output_tokens != options.get("num_predict"):
            raise Fault("overflow", "the reply filled the context window")

    def _adapt(self, fault: Fault, sent: bytes) -> bool:
        """The server's default window may be far smaller than the model's, so ask for more."""
        facts = self._facts
        if fault.kind != "overflow" or not facts or facts.is_chosen or b'"num_ctx":' in sent:
            return False
        options = self._settings.get("options") or {}
        self._configure(self._settings | {"options": options | {"num_ctx": facts.context_tokens}})
        return True

    def _path(self, base: str, streamed: bool) -> str:
        return _api(base, "chat")

    def _options(self) -> dict[str, Any]:
        """Settings in their Chat Completions spelling still apply."""
        settings = self._settings
        options = {new: settings[old] for old, new in _OPTIONS.items() if old in settings}
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        options |= {"num_ctx": self._context_tokens, **(settings.get("options") or {})}
        return {name: value for name, value in options.items() if value is not None}

    def _fields(self, streamed: bool) -> dict[str, Any]:
        fields = {k: v for k, v in super()._fields(False).items() if k not in _OPTIONS}
        reasoning = fields.pop("reasoning", {})
        if effort := fields.pop("reasoning_effort", None) or dict(reasoning).get("effort"):
            fields.setdefault("think", effort != "none" and effort)
        if asked := dict(fields.pop("response_format", {})):
            fields.setdefault("format", asked.get("json_schema", {}).get("schema", "json"))
        ours = {"stream": streamed, "options": self._options()}
        return {"truncate": False, "shift": False} | fields | ours

    def _prefer_likeliest(self, fields: dict[str, Any]) -> None:
        if "temperature" not in self._settings:
            fields["options"].setdefault("temperature", 0)

    def _constrain(self, schema: dict[str, Any], strict: bool) -> dict[str, Any]:
        return {} if self._settings.keys() & {"format", "response_format"} else {"format": schema}

    def _encode_user(self, text: str, files: Sequence[File]) -> bytes:
        images = {"images": [as_base64(file) for file in files]} if files else {}
        return dumps({"role": "user", "content": text, **images})

    def _encode_reply(self, reply: Reply, ids: Sequence[str], native: Any) -> bytes:
        native = native or {}
        message = {"role": "assistant", "content": native.get("inline", "") + reply.text}
        if "reasoning" in native:
            message["thinking"] = native["reasoning"]
        if reply.calls:
            message["tool_calls"] = [
                {"id": call_id, "function": {"name": call.tool, "arguments": loads(call.arguments)}}
                for call, call_id in zip(reply.calls, ids, strict=True)
            ]
        return dumps(message)

    def _encode_results(self, results: Results, ids: Sequence[str]) -> bytes:
        messages = [
            {"role": "tool", "tool_call_id": call_id, "content": result.text or EMPTY}
            | {"tool_name": as_sent(result.call, self._dialect).tool}
            for result, call_id in zip(results.results, ids, strict=True)
        ]
        return items(messages) + self._files_after(results)


def _api(base: str, verb: str) -> str:
    return f"{base.removesuffix('/v1')}/api/{verb}"


def _facts_from(shown: dict[str, Any]) -> _Facts:
    info = shown.get("model_info") or {}
    most = info.get(f"{info.get('general.architecture')}.context_length")
    chosen = re.search(r"^num_ctx\s+(\d+)", str(shown.get("parameters")), re.MULTILINE)
    wanted = int(chosen[1]) if chosen else GROWN_CONTEXT_TOKENS
    tokens = min(wanted, most) if isinstance(most, int) else wanted
    return _Facts(tokens, bool(chosen), "vision" in (shown.get("capabilities") or ["vision"]))
