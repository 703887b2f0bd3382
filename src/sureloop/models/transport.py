"""One HTTP exchange with a model: a POST, answered by JSON or by a stream of JSON events.

Only a model's first request imports this, because aiohttp is slow to load.
"""

import asyncio
import codecs
import contextlib
import json
import os
import resource
from collections.abc import Callable
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from sureloop.concurrency import PerLoop
from sureloop.models import exact_json
from sureloop.models.faults import Fault, from_response
from sureloop.models.providers import is_loopback
from sureloop.models.timeout import Timeout
from sureloop.models.wire import Body, ReplyReader
from sureloop.text import dumps

MAX_STREAM_BYTES = 64 * 2**20  # Most of a stream is framing, a few hundred bytes for each token.
MAX_JSON_BYTES = 8 * 2**20  # Of a reply that is not streamed, or of one event of a stream.
MAX_JSON_CONTAINERS = 500_000  # An empty object takes over twenty times its size in memory.
# After a stream's last event, the wait for its end, without which the connection cannot be reused.
LINGER_SECONDS = 0.25
_SENT_APART_BYTES = 2**16


def _new_session() -> aiohttp.ClientSession:
    """All models on one event loop share a session, so it keeps no cookies."""
    # Requests queue only when the process would otherwise run out of file descriptors, which the
    # store and the tools need too.
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=max(files * 3 // 4, 0), keepalive_timeout=60),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


_session = PerLoop(_new_session, aiohttp.ClientSession.close)


class _Joined(aiohttp.Payload):
    """Joined only as it is sent, so that no second copy of a history waits for the reply."""

    _value: Body

    @property
    def size(self) -> int:
        return self._value.size()

    async def write(self, writer: AbstractStreamWriter) -> None:
        body = self._value.joined()
        if len(body) > _SENT_APART_BYTES:  # Otherwise aiohttp copies it, to join it to the headers.
            writer.send_headers()
        await writer.write(body)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._value.joined().decode(encoding, errors)


class Endpoint:
    """An address, with all that can be worked out before the first request."""

    def __init__(self, base_url: str, path: Callable[[str], str], timeout: Timeout) -> None:
        base = URL(base_url)
        if base.scheme not in ("http", "https") or not base.host or base.user or base.password:
            raise ValueError
        self.url = base.with_path(path(base.path.rstrip("/"))).with_query(base.query)
        self.origin = str(base.origin())  # A path or a query may hold a secret.
        self._proxy = None
        if not is_loopback(base.host):
            proxies = getproxies()
            proxy = proxies.get(base.scheme) or proxies.get("all")
            if proxy and not proxy_bypass(f"{base.host}:{base.port}"):
                self._proxy = URL(proxy if "://" in proxy else f"http://{proxy}")
        self._timeout = timeout
        self._limits = aiohttp.ClientTimeout(
            total=timeout.total,
            sock_connect=timeout.connect,
            sock_read=timeout.read if timeout.read < timeout.total else None,
        )

    async def post(self, headers: dict[str, str], body: Body, reader: ReplyReader) -> None:
        """Give the response to `reader`, or raise a Fault."""
        session = await _session.get()
        try:
            async with session.post(
                self.url,
                data=_Joined(body),
                headers=headers,
                proxy=self._proxy,
                timeout=self._limits,
                allow_redirects=False,
            ) as response:
                await _read(response, reader)
                if not response.content.is_eof():
                    await _linger(response)
        except Exception as error:
            if fault := self._network_fault(error):
                raise fault from None
            raise

    async def fetch(self, headers: dict[str, str], body: object = None) -> dict[str, Any]:
        """The JSON object that a GET gives, or a POST of `body`. It is empty if there is none."""
        session, data = await _session.get(), None if body is None else dumps(body)
        try:
            async with session.request(
                "POST" if data else "GET",
                self.url,
                data=data,
                headers=headers,
                proxy=self._proxy,
                timeout=self._limits,
                allow_redirects=False,
            ) as response:
                content = await _whole_body(response)
        except Exception as error:
            raise self._network_fault(error) or error from None
        if response.status in (401, 408, 429, 500, 502, 503, 504):  # It may answer later.
            raise from_response(response.status, response.headers, content)
        with contextlib.suppress(ValueError, RecursionError):
            if response.status == 200 and isinstance(value := _parse(content), dict):
                return value
        return {}

    def _network_fault(self, error: Exception) -> Fault | None:
        """Describe an error in our own words, since aiohttp's quote addresses and headers."""
        via = " through the proxy" if self._proxy else ""
        match error:
            case aiohttp.ClientSSLError():
                return Fault("address", f"TLS failed{via}; for a private CA, set SSL_CERT_FILE")
            case aiohttp.ClientHttpProxyError():
                return Fault("unreachable", f"the proxy answered HTTP {error.status}")
            case aiohttp.ClientConnectorDNSError():
                return Fault("unreachable", f"no such host{via}")
            case aiohttp.ClientConnectorError():
                # There is no error number when the server hangs up during the TLS handshake.
                why = os.strerror(error.errno).lower() if error.errno else "the connection failed"
                return Fault("unreachable", why + via)
            case aiohttp.ConnectionTimeoutError():
                return Fault("unreachable", f"no connection{via} in {self._timeout.connect:g} s")
            case aiohttp.SocketTimeoutError():
                return Fault("temporary", f"silent for {self._timeout.read:g} s")
            case TimeoutError():
                return Fault("temporary", f"no whole reply in {self._timeout.total:g} s")
            case aiohttp.ClientError() | aiohttp.http.HttpProcessingError() | OSError():
                return Fault("temporary", f"the connection broke{via}")
        return None


def _too_large(limit: int) -> Fault:
    return Fault("too_large", f"over {limit >> 20} MB")


def _parse(data: bytes) -> Any:
    if data.count(b"{") + data.count(b"[") > MAX_JSON_CONTAINERS:
        raise Fault("too_large", f"over {MAX_JSON_CONTAINERS:,} objects and arrays")
    return exact_json.read_body(data.removeprefix(codecs.BOM_UTF8).decode(errors="replace"))


async def _whole_body(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    while not response.content.at_eof():
        chunks.append(await response.content.readany())
        if response.content.total_bytes > MAX_JSON_BYTES:
            raise _too_large(MAX_JSON_BYTES)
    return b"".join(chunks)


async def _read(response: aiohttp.ClientResponse, reader: ReplyReader) -> None:
    content, content_type = response.content, response.headers.get("Content-Type", "")
    try:
        if response.status == 200 and ("event-stream" in content_type or "ndjson" in content_type):
            events = _Events(reader, bare_lines="ndjson" in content_type)
            while not (content.at_eof() or events.done):
                events.feed(await content.readany())
                if content.total_bytes > MAX_STREAM_BYTES:
                    raise _too_large(MAX_STREAM_BYTES)
            events.close()
            return
        body = await _whole_body(response)
        if response.status != 200 or body[:1000].lstrip().startswith(b"<"):
            raise from_response(response.status, response.headers, body)
        reader.whole(_parse(body))
    except json.JSONDecodeError:
        raise Fault("temporary", "the reply was cut off or was not JSON") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError):
        raise Fault("address", "JSON of another shape") from None


async def _linger(response: aiohttp.ClientResponse) -> None:
    with contextlib.suppress(Exception):  # The reply is whole, whatever happens now.
        async with asyncio.timeout(LINGER_SECONDS):
            await response.content.wait_eof()


class _Events:
    """Splits server-sent events, or lines of JSON, out of chunks that may end at any byte."""

    def __init__(self, reader: ReplyReader, bare_lines: bool) -> None:
        self._reader = reader
        self._bare_lines = bare_lines
        self._unfinished: list[bytes] = []
        self._data: list[bytes] = []
        self._bytes_since_event = 0
        self.done = False

    def feed(self, chunk: bytes) -> None:
        self._bytes_since_event += len(chunk)
        if self._bytes_since_event > MAX_JSON_BYTES:
            raise _too_large(MAX_JSON_BYTES)
        lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            text = b"".join([*self._unfinished, lines]).removeprefix(codecs.BOM_UTF8)
            self._unfinished.clear()
            for line in text.split(b"\n"):
                if self._bare_lines:
                    self._dispatch(line)
                elif line.startswith(b"data:"):
                    self._data.append(line[5:])
                elif self._data and line in (b"", b"\r"):
                    self._dispatch(b"\n".join(self._data))
                    self._data.clear()
        self._unfinished.append(rest)

    def _dispatch(self, data: bytes) -> None:
        data = data.strip()
        if data == b"[DONE]":
            self.done = True
        elif data and not self.done:
            self._bytes_since_event = 0
            self._reader.event(_parse(data))
            self.done = self._reader.ended

    def close(self) -> None:
        self.feed(b"\n\n")
        self._reader.end_of_stream(self.done)
