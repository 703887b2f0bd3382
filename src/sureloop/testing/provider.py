"""A stand-in provider on loopback that speaks Chat Completions, Responses and Anthropic."""

import contextlib
import json
import socket
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from sureloop.models.hosted import Hosted
from sureloop.models.planner import as_reply
from sureloop.models.strings import PROTOCOLS
from sureloop.testing.provider_wire import WIRES, Turn
from sureloop.text import dumps

__all__ = ["Raw", "Received", "StandIn", "Turn", "error"]

_PATHS = {"completions": "chat", "responses": "responses", "messages": "anthropic"}


@dataclass(frozen=True)
class Raw:
    """An HTTP response exactly as given. A list of bytes is sent chunk by chunk."""

    body: str | bytes | Sequence[bytes]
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

    protocol: str  # "chat", "responses" or "anthropic".
    path: str
    headers: dict[str, str]  # With names in lower case.
    body: dict[str, Any]


class StandIn:
    """A real HTTP server that plays the given replies in order, in whichever protocol is asked.

    A reply is text, `call(...)`, a list of calls, a Pydantic model, a `Turn`, an `error(...)`, a
    `Raw` response, or a function from the `Received` request to one of those. `then` answers
    every request after the last. Like a real provider, it refuses a wrong `key`, and history
    in which a call lacks its result.
    """

    def __init__(self, *replies: Any, then: Any = None, key: str | None = None) -> None:
        self.replies = deque(replies)  # Those not yet played. More may be added.
        self.requests: list[Received] = []
        self._then = error(400, "The stand-in has no reply left.") if then is None else then
        self._key = key
        self._lock = threading.Lock()
        self._server = _Server(self._respond)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def model(self, protocol: str = "chat", name: str = "stand-in", **options: Any) -> Hosted:
        """A model that asks this server in "chat", "responses" or "anthropic"."""
        options = {"base_url": self.url, "api_key": self._key} | options
        return PROTOCOLS[protocol](name, **options)

    def close(self) -> None:
        """Stop serving and drop every connection, as a provider that is down would."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _respond(self, request: Received) -> Raw:
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
            sent = request.headers.get("api-key") or request.headers.get("authorization", "")
            if self._key and sent.removeprefix("Bearer ") != self._key:
                return error(401, f"Incorrect API key provided: {sent}", "invalid_api_key")
            if not request.protocol:
                return error(404, "No such path.")
            if fault := _history_fault(request.body):
                return error(400, fault, "invalid_request_error")
            reply = self.replies.popleft() if self.replies else self._then
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, Raw):
            return reply
        if not isinstance(reply, Turn):
            plain = as_reply(reply, "")
            reply = Turn(
                plain.text, plain.calls, cut_off=bool(plain.problem), refusal=plain.refusal
            )
        whole, events = WIRES[request.protocol](reply, number)
        if not request.body.get("stream"):
            body = dumps(whole)
            sent_part = body[: len(body) // 2] if reply.broken else body
            return Raw(sent_part, delay=reply.delay, broken=reply.broken)
        return Raw(events, content_type="text/event-stream", delay=reply.delay, broken=reply.broken)


def _history_fault(body: dict[str, Any]) -> str | None:
    """Why a provider would refuse a request's history, in any of the three protocols."""
    used: set[str] = set()
    unanswered: set[str] = set()
    for message in body.get("messages") or body.get("input") or ():
        if not isinstance(message, dict):
            continue
        blocks = message["content"] if isinstance(message.get("content"), list) else []
        parts = [message, *blocks, *(message.get("tool_calls") or ())]
        results = [
            part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id")
            for part in parts
            if part.get("role") == "tool"
            or part.get("type") in ("tool_result", "function_call_output")
        ]
        for result in results:
            if result not in unanswered:
                return f"The result for {result!r} follows no open call."
            unanswered.remove(result)
        if unanswered and "messages" in body and message.get("role") != "tool":
            break
        if unanswered and message.get("role") == "user":
            break
        for part in parts:
            if part.get("type") in ("function", "function_call", "tool_use"):
                call_id = part.get("call_id") or part.get("id")
                if not call_id or call_id in used:
                    return f"The call id {call_id!r} is empty or repeated."
                used.add(call_id)
                unanswered.add(call_id)
    return f"The call {min(unanswered)!r} has no result." if unanswered else None


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, respond: Callable[[Received], Raw]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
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

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        protocol = _PATHS.get(urlsplit(self.path).path.rpartition("/")[2], "")
        headers = {name.lower(): value for name, value in self.headers.items()}
        raw = self.server.respond(Received(protocol, self.path, headers, body))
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
