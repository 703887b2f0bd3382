"""A stand-in provider on loopback that speaks each of the protocols that Sureloop does."""

import contextlib
import json
import re
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from sureloop.errors import UsageError
from sureloop.lowlevel import PROTOCOLS, PROVIDERS, Hosted, as_reply
from sureloop.models import Usage
from sureloop.testing.provider_rules import refusal, tokens_in
from sureloop.testing.provider_wire import USUAL_USAGE, WIRES, Turn
from sureloop.text import dumps

__all__ = ["Raw", "Received", "StandIn", "Turn", "error"]

# By the last word of the path.
_PATHS = {
    "completions": "chat",
    "responses": "responses",
    **dict.fromkeys(["messages", "rawPredict", "streamRawPredict"], "anthropic"),
    "chat": "ollama",
}
_KEY_HEADERS = ("api-key", "x-api-key", "authorization")
_TOO_LONG = {
    "anthropic": "prompt is too long: {} tokens > {} maximum",
    "ollama": "the input length exceeds the context length",
    "chat": "Your messages resulted in {} tokens. This model's maximum context length is {}.",
    "responses": "Your input exceeds the context window of this model.",
}


@dataclass(frozen=True)
class Raw:
    """An HTTP response exactly as given. A list of bytes is sent chunk by chunk."""

    body: str | bytes | Iterable[bytes]
    status: int = 200
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0  # Seconds before each chunk.
    broken: bool = False  # Drop the connection in place of ending the body.


def error(status: int, message: str = "", code: str = "", retry_after: float | None = 0) -> Raw:
    """An error response. By default it asks for a retry at once, so that tests need not wait."""
    body = {"type": "error", "error": {"type": code, "code": code, "message": message}}
    headers = {} if retry_after is None else {"Retry-After": f"{retry_after:g}"}
    return Raw(dumps(body), status, headers=headers)


@dataclass(frozen=True)
class Received:
    """A request that the stand-in got."""

    protocol: str  # "chat", "responses", "anthropic" or "ollama".
    path: str
    headers: dict[str, str]  # With names in lower case.
    body: dict[str, Any]


class StandIn:
    """A real HTTP server that plays the given replies in order, in whichever protocol is asked.

    A reply is text, `call(...)`, a list of calls, a Pydantic model, a `Turn`, an `error(...)`, a
    `Raw` response, or a function from the `Received` request to one of those. `then` answers
    every request after the last. Like a real provider, it refuses a wrong `key`, history in
    which a call lacks its result, and the schemas that `provider` refuses. With `context_tokens`
    it also refuses a longer request, and reports the size of each one as its usage.
    """

    def __init__(
        self,
        *replies: Any,
        then: Any = None,
        key: str | None = None,
        provider: str | None = None,
        context_tokens: int | None = None,
    ) -> None:
        if provider not in (None, *PROVIDERS):
            raise UsageError(f"Unknown provider {provider!r}. Use one of {', '.join(PROVIDERS)}.")
        if context_tokens is not None and not (type(context_tokens) is int and context_tokens > 0):
            raise UsageError("context_tokens is a whole number above 0, or None.")
        self.replies = deque(replies)  # Those not yet played. More may be added.
        self.requests: list[Received] = []
        self.refused: list[Received] = []  # The requests that broke a rule or were too long.
        self._provider, self._context_tokens = provider, context_tokens
        self._then = error(400, "The stand-in has no reply left.") if then is None else then
        self._key = key
        self._lock = threading.Lock()
        self._server = _Server(self._respond, self._describe)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def model(self, protocol: str = "chat", name: str = "stand-in", **options: Any) -> Hosted:
        """A model that asks this server in "chat", "responses", "anthropic" or "ollama"."""
        if protocol not in list(PROTOCOLS):
            raise UsageError(f"Unknown protocol {protocol!r}. Use one of {', '.join(PROTOCOLS)}.")
        own: dict[str, Any] = {"base_url": self.url, "api_key": self._key}
        own |= {"context_tokens": self._context_tokens}
        if self._provider:
            own["provider"] = self._provider
        return PROTOCOLS[protocol](name, **own | options)

    def close(self) -> None:
        """Stop serving and drop every connection, as a provider that is down would."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, path: str) -> Raw:
        """What Ollama says of itself and of a model. Any other provider has no such path."""
        if self._provider != "ollama" or not path.endswith(("/api/version", "/api/show")):
            return error(404, "No such path.")
        window = {"parameters": f"num_ctx {self._context_tokens}"} if self._context_tokens else {}
        return Raw(dumps({"version": "0", "capabilities": ["tools", "vision"], **window}))

    def _refusal(self, request: Received, tokens: int) -> Raw | None:
        if problem := refusal(request.body, request.protocol, self._provider):
            return error(400, problem, "invalid_request_error")
        if self._context_tokens and tokens > self._context_tokens:
            message = _TOO_LONG[request.protocol].format(tokens, self._context_tokens)
            openai = request.protocol in ("chat", "responses")
            return error(400, message, "context_length_exceeded" if openai else "")
        return None

    def _respond(self, request: Received) -> Raw:
        tokens = tokens_in(request.body) if self._context_tokens else 0
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
            sent = next(filter(None, map(request.headers.get, _KEY_HEADERS)), "")
            if self._key and sent.removeprefix("Bearer ") != self._key:
                return error(401, f"Incorrect API key provided: {sent}", "invalid_api_key")
            if not request.protocol:
                return error(404, "No such path.")
            if refused := self._refusal(request, tokens):
                self.refused.append(request)
                return refused
            reply = self.replies.popleft() if self.replies else self._then
        if callable(reply):
            try:
                reply = reply(request)
            except Exception as failure:
                # If the connection only dropped, the client would retry and get the next reply.
                return error(400, f"The stand-in's reply function raised {failure!r}.")
        if isinstance(reply, Raw):
            return reply
        if not isinstance(reply, Turn):
            plain = as_reply(reply, "")
            reply = Turn(
                plain.text, plain.calls, cut_off=bool(plain.problem), refusal=plain.refusal
            )
        if tokens and reply.usage is USUAL_USAGE:
            written = [reply.text, reply.reasoning, *(c.tool + c.arguments for c in reply.calls)]
            reply = replace(reply, usage=Usage(tokens, sum(map(len, written)) // 4 + 1))
        whole, events = WIRES[request.protocol](reply, number)
        if not request.body.get("stream"):
            body = dumps(whole)
            sent_part = body[: len(body) // 2] if reply.broken else body
            return Raw(sent_part, delay=reply.delay, broken=reply.broken)
        framing = "application/x-ndjson" if request.protocol == "ollama" else "text/event-stream"
        return Raw(events, content_type=framing, delay=reply.delay, broken=reply.broken)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, respond: Callable[[Received], Raw], describe: Callable[[str], Raw]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.describe = respond, describe
        self.closed = threading.Event()
        self.connections: set[socket.socket] = set()

    def server_bind(self) -> None:  # The inherited one looks up this host's name, which can hang.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def close(self) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()
        for connection in self.connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with contextlib.suppress(ConnectionError):  # The client may leave at any time.
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_GET(self) -> None:
        self._send(self.server.describe(self.path))

    def do_POST(self) -> None:
        body = None
        with contextlib.suppress(ValueError):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        if not isinstance(body, dict):
            self.close_connection = True  # Some of the body may not have been read.
            self._send(error(400, "The body must be a JSON object, with a Content-Length."))
            return
        if self.path.endswith("/api/show"):
            self._send(self.server.describe(self.path))
            return
        protocol = _PATHS.get(re.split("[/:]", urlsplit(self.path).path)[-1], "")
        headers = {name.lower(): value for name, value in self.headers.items()}
        self._send(self.server.respond(Received(protocol, self.path, headers, body)))

    def _send(self, raw: Raw) -> None:
        self.send_response(raw.status)
        framing = {"Content-Type": raw.content_type, "Transfer-Encoding": "chunked"}
        for name, value in {**framing, **raw.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        content = raw.body.encode() if isinstance(raw.body, str) else raw.body
        for chunk in filter(None, [content] if isinstance(content, bytes) else content):
            if raw.delay and self.server.closed.wait(raw.delay):
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if raw.broken:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass
