"""One HTTP exchange with a model: a POST, answered by JSON or by a stream of JSON events.

Only a model's first request imports this, because aiohttp is slow to load.
"""

import asyncio
import contextlib
import json
import os
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from sureloop.concurrency import PerLoop
from sureloop.models.faults import Fault, from_response
from sureloop.models.providers import is_loopback
from sureloop.models.wire import Body, ReplyReader
from sureloop.text import loads

if TYPE_CHECKING:
    from sureloop.models.hosted import Timeout

MAX_RESPONSE_BYTES = 128 * 2**20
# After a stream's last event, the wait for its end, without which the connection cannot be reused.
LINGER_SECONDS = 0.25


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
        await writer.write(self._value.joined())

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._value.joined().decode(encoding, errors)


class Endpoint:
    """An address, with all that can be worked out before the first request."""

    def __init__(self, base_url: str, path: Callable[[str], str], timeout: "Timeout") -> None:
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
                return Fault("unreachable", os.strerror(error.errno or 0).lower() + via)
            case aiohttp.ConnectionTimeoutError():
                return Fault("unreachable", f"no connection{via} in {self._timeout.connect:g} s")
            case aiohttp.SocketTimeoutError():
                return Fault("temporary", f"silent for {self._timeout.read:g} s")
            case TimeoutError():
                return Fault("temporary", f"no whole reply in {self._timeout.total:g} s")
            case aiohttp.ClientError() | aiohttp.http.HttpProcessingError() | OSError():
                return Fault("temporary", f"the connection broke{via}")
        return None


async def _read(response: aiohttp.ClientResponse, reader: ReplyReader) -> None:
    content = response.content
    streamed = response.status == 200 and "event-stream" in response.headers.get("Content-Type", "")
    events = _Events(reader) if streamed else None
    chunks: list[bytes] = []
    take = events.feed if events else chunks.append
    try:
        while not (content.at_eof() or (events and events.done)):
            take(await content.readany())
            if content.total_bytes > MAX_RESPONSE_BYTES:
                raise Fault("address", f"a response of over {MAX_RESPONSE_BYTES >> 20} MB")
        if events:
            events.close()
        elif response.status != 200 or b"".join(chunks[:1]).lstrip().startswith(b"<"):
            raise from_response(response.status, response.headers, b"".join(chunks))
        else:
            reader.whole(loads(b"".join(chunks)))
    except (json.JSONDecodeError, UnicodeError):
        raise Fault("temporary", "the reply was cut off or was not JSON") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError):
        raise Fault("address", "JSON of another shape") from None


async def _linger(response: aiohttp.ClientResponse) -> None:
    with contextlib.suppress(Exception):  # The reply is whole, whatever happens now.
        async with asyncio.timeout(LINGER_SECONDS):
            await response.content.wait_eof()


class _Events:
    """Splits server-sent events out of chunks that may end at any byte."""

    def __init__(self, reader: ReplyReader) -> None:
        self._reader = reader
        self._unfinished: list[bytes] = []
        self._data: list[str] = []
        self.done = False

    def feed(self, chunk: bytes) -> None:
        lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            text = b"".join([*self._unfinished, lines]).decode("utf-8-sig", "replace")
            self._unfinished.clear()
            for line in text.split("\n"):
                if line.startswith("data:"):
                    self._data.append(line[5:])
                elif self._data and line in ("", "\r"):
                    self._dispatch("\n".join(self._data).strip())
                    self._data.clear()
        self._unfinished.append(rest)

    def _dispatch(self, data: str) -> None:
        if data == "[DONE]":
            self.done = True
        elif data and not self.done:
            self._reader.event(loads(data))
            self.done = self._reader.ended

    def close(self) -> None:
        self.feed(b"\n\n")
        self._reader.end_of_stream(self.done)
