"""One HTTP exchange with a model: a POST, answered by JSON or by a stream of JSON events."""

import asyncio
import contextlib
import json
import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sureloop.concurrency import PerLoop
from sureloop.errors import UsageError
from sureloop.models.faults import Fault, from_response
from sureloop.models.providers import is_loopback
from sureloop.models.wire import ReplyReader

if TYPE_CHECKING:
    import aiohttp

MAX_RESPONSE_BYTES = 128 * 2**20
# After a stream's last event, the wait for its end, without which the connection cannot be reused.
LINGER_SECONDS = 0.25


@dataclass(frozen=True)
class Timeout:
    """Seconds for one attempt: to connect, for the next bytes to arrive, and in all."""

    connect: float = 10
    read: float = 300
    total: float = 600

    def __post_init__(self) -> None:
        if not all(isinstance(s, int | float) and 0 < s < 1e9 for s in vars(self).values()):
            raise UsageError("A model's timeout is a number of seconds above 0, or a Timeout.")


def _open_session() -> "aiohttp.ClientSession":
    import aiohttp

    # Requests queue only when the process would otherwise run out of files, which the store and
    # the tools need too. Every model shares this session, so it keeps no cookies.
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=max(files * 3 // 4, 0), keepalive_timeout=60),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


_session = PerLoop(_open_session)


class Endpoint:
    """An address, with all that can be worked out before the first request."""

    def __init__(self, base_url: str, path: Callable[[str], str], timeout: Timeout) -> None:
        import aiohttp
        from yarl import URL

        base = URL(base_url)
        if base.scheme not in ("http", "https") or not base.host or base.user or base.password:
            raise ValueError
        self.url = base.with_path(path(base.path.rstrip("/"))).with_query(base.query)
        self.origin = str(base.origin())  # A path or a query may hold a secret.
        self._proxy = None
        if not is_loopback(base.host):
            from urllib.request import getproxies, proxy_bypass

            proxies = getproxies()
            proxy = proxies.get(base.scheme) or proxies.get("all")
            if proxy and not proxy_bypass(f"{base.host}:{base.port}"):
                self._proxy = URL(proxy if "://" in proxy else f"http://{proxy}")
        self._timeout = aiohttp.ClientTimeout(
            total=timeout.total, sock_connect=timeout.connect, sock_read=timeout.read
        )

    async def post(self, headers: dict[str, str], body: bytes, reader: ReplyReader) -> None:
        """Give the response to `reader`, or raise a Fault."""
        session = await _session.get()
        try:
            async with session.post(
                self.url,
                data=body,
                headers=headers,
                proxy=self._proxy,
                timeout=self._timeout,
                allow_redirects=False,
            ) as response:
                await _read(response, reader)
        except Fault:
            raise
        except Exception as error:
            if fault := self._network_fault(error):
                raise fault from None
            raise

    def _network_fault(self, error: Exception) -> Fault | None:
        """Describe an error in our own words, since aiohttp's quote addresses and headers."""
        import aiohttp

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
                return Fault(
                    "unreachable", f"no connection{via} in {self._timeout.sock_connect:g} s"
                )
            case aiohttp.SocketTimeoutError():
                return Fault("temporary", f"silent for {self._timeout.sock_read:g} s")
            case TimeoutError():
                return Fault("temporary", f"no whole reply in {self._timeout.total:g} s")
            case aiohttp.ClientError() | aiohttp.http.HttpProcessingError() | OSError():
                return Fault("temporary", f"the connection broke{via}")
        return None


async def _read(response: "aiohttp.ClientResponse", reader: ReplyReader) -> None:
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
            reader.whole(json.loads(b"".join(chunks)))
    except (json.JSONDecodeError, UnicodeError):
        raise Fault("temporary", "the reply was cut off or was not JSON") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError):
        raise Fault("address", "JSON of another shape") from None
    if not content.is_eof():
        with contextlib.suppress(Exception):  # The reply is complete, whatever happens now.
            async with asyncio.timeout(LINGER_SECONDS):
                await content.wait_eof()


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
            self._reader.event(json.loads(data))
            self.done = self._reader.ended

    def close(self) -> None:
        self.feed(b"\n\n")
        self._reader.end_of_stream(self.done)
