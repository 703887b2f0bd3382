"""A model behind HTTP, whatever its protocol: keys, retries, prices and error lines."""

import asyncio
import logging
import re
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sureloop import clock
from sureloop.concurrency import in_thread, invoke
from sureloop.errors import ModelError, UsageError
from sureloop.messages import Reply, Usage
from sureloop.models import json_mode, prices, schemas
from sureloop.models.base import Request
from sureloop.models.faults import (
    ABOUT_SCHEMAS,
    BLAMES_FILES,
    MENTIONS_FILES,
    Fault,
    explain,
    redacted,
)
from sureloop.models.providers import BAD_URL, choose, first_set
from sureloop.models.repairs import repair
from sureloop.models.timeout import Timeout
from sureloop.models.wire import Body, ReplyReader, Watched, require_context_tokens
from sureloop.models.writer import RequestWriter, Style, media_of
from sureloop.text import shorten

if TYPE_CHECKING:
    from sureloop.models.transport import Endpoint

log = logging.getLogger("sureloop.models")

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 120
_SET_BY_THE_AGENT = {"model", "messages", "input", "system", "instructions", "tools", "n"}
_UNMETERED = (
    "the server reported no usage, so the limit on tokens or cost could never be reached. "
    "Have it report usage, or limit steps instead."
)


class Hosted(RequestWriter):
    """A model behind HTTP. A subclass gives one protocol's shapes.

    Args:
        model: The provider's name for the model.
        base_url: The API's address. Unless it is a known provider's own, no key is read from
            the environment.
        api_key: The key, or a function that gives it, called before each attempt.
        timeout: Seconds for one attempt, or a `Timeout` for each of its parts.
        settings: More fields for each request, sent as given. None removes a default.
        tool_mode: "native" tool calling, "json" for a model without it, or "auto" to switch
            from the first to the second when the server says so.
        price: Dollars for a million tokens, as a `Price` or `(input, output)`.
        retries: Further attempts after a temporary failure.
        headers: More headers for each request.
        provider: Whose address, key and prices to use, as in a model string.
        context_tokens: The model's context window, where it is unknown or should be smaller.
    """

    _reader: ClassVar[type[ReplyReader]]
    _default_provider: ClassVar[str] = "openai"
    _default_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        api_key: str | Callable[[], str | Awaitable[str]] | None = None,
        *,
        timeout: float | Timeout | None = None,
        settings: Mapping[str, Any] | None = None,
        tool_mode: Literal["auto", "native", "json"] = "auto",
        price: prices.Price | tuple[float, float] | None = None,
        retries: int = 3,
        headers: Mapping[str, str] | None = None,
        provider: str | None = None,
        context_tokens: int | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise UsageError("Give the model's name, as in ollama:qwen3.")
        if tool_mode not in ("auto", "native", "json"):
            raise UsageError(f'tool_mode is "auto", "native" or "json", not {tool_mode!r}.')
        if not isinstance(retries, int) or retries < 0:
            raise UsageError("retries is a whole number, 0 or more.")
        if not (isinstance(settings, Mapping | None) and isinstance(headers, Mapping | None)):
            raise UsageError("Give settings and headers as dicts.")
        if taken := _SET_BY_THE_AGENT.intersection(settings or ()):
            raise UsageError(f"Remove {min(taken)!r} from settings: the agent sets it.")
        if not (isinstance(api_key, str | None) or callable(api_key)):
            raise UsageError("api_key is a string, or a function that gives one.")
        pairs = (headers or {}).items()
        if not all(type(k) is type(v) is str and f"{k}{v}".isprintable() for k, v in pairs):
            raise UsageError("Each header's name and value are one line of text.")
        if isinstance(price, tuple | list) and 2 <= len(price) <= 4:
            price = prices.Price(*price)
        if not isinstance(price, prices.Price | None):
            raise UsageError("Give price=(input, output), in US dollars for a million tokens.")
        self._provider = choose(provider, base_url, self._default_provider)
        self.model = model
        self.name = f"{self._provider.name}:{model}"
        self.tool_mode = tool_mode
        self._context_tokens = require_context_tokens(context_tokens)
        self._price = price
        self._api_key = api_key
        self._retries = retries
        self._timeout = timeout if isinstance(timeout, Timeout) else Timeout(total=timeout)
        self._extra_headers = {name.lower(): value for name, value in pairs}
        self._endpoints: dict[bool, Endpoint] = {}
        self._headers: dict[str, str] = {}
        self._dialect = schemas.dialect_of(self._provider.name, self.protocol, model)
        self._refused_schemas: list[object] = []
        self._given = set(settings or ())
        try:
            self._configure({**self._defaults(), **self._provider.settings, **(settings or {})})
        except (TypeError, ValueError):
            raise UsageError("settings must hold only JSON values.") from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _defaults(self) -> dict[str, Any]:
        """The settings that the user's own are added to."""
        return {}

    @abstractmethod
    def _path(self, base: str, streamed: bool) -> str:
        """The path to post to, given the base URL's."""

    def _adapt(self, fault: Fault, sent: bytes) -> bool:
        """Change later requests so as to avoid `fault`, and say whether to try again.

        `sent` is the start of the request, with every field but the history.
        """
        return False

    def _check(self, reader: ReplyReader) -> None:
        """Raise a Fault if a complete reply shows that the request failed."""

    # Asking.

    async def reply(self, request: Request) -> Reply:
        """Ask for the next reply, and again after a failure that may pass."""
        sink = Watched(request.stream) if request.stream else None
        constraint = request.output_schema, bool(request.tools)
        constrained = constraint not in self._refused_schemas
        style = first = Style(self.tool_mode == "json", self._dialect, constrained)
        failed: list[ReplyReader] = []  # Attempts that broke are billed too.
        retries = 0
        while True:
            write: Callable[[str], None] | None = sink.write if sink else None
            if write and style.as_json and json_mode.applies(request):
                write = json_mode.listen(write, request)
            reader, body = self._reader(write), self._body(request, style)
            endpoint = self._endpoints.get(body.streamed) or self._connect(body.streamed)
            headers = await self._authorize()
            try:
                await endpoint.post(headers, body, reader)
                self._check(reader)
                break
            except Fault as fault:
                fault.detail = redacted(fault.detail, self._secrets(endpoint, headers)).rstrip(".")
                if sink:
                    sink.discard()
                failed.append(reader)
                if fault.kind in ("bad_call", "refusal"):
                    return self._rejected(fault, failed)
                self._blame_files(fault, request)
                wait = 0.0
                if changed := self._avoid(fault, request, style, body):
                    style = changed
                else:
                    wait = self._wait_after(fault, retries)
                    allowed = min(MAX_RETRY_AFTER_SECONDS, request.deadline - time.monotonic())
                    if not fault.temporary or retries == self._retries or wait >= allowed:
                        raise self._explain(fault, endpoint) from None
                    retries += 1
                    log.info("model=%s retry=%d wait=%.2fs", self.name, retries, wait)
                cause = shorten(fault.detail, 200)
            if request.on_retry:
                await request.on_retry(cause, wait)
            await asyncio.sleep(wait)
        # A plainer style is kept only once it has worked, since the cause may have been another.
        if style.dialect is not first.dialect:
            self._dialect = style.dialect
        elif constrained and not style.constrained and constraint not in self._refused_schemas:
            self._refused_schemas.append(constraint)
        reply = self._finish(reader, failed, request, style)
        if sink and not (reply := repair(reply, request)).problem:
            sink.replace(reply.text)
        return reply

    def _wait_after(self, fault: Fault, retries: int) -> float:
        if fault.retry_after is not None:
            return fault.retry_after
        return clock.backoff(retries, FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)

    def _blame_files(self, fault: Fault, request: Request) -> None:
        """Servers say that a model reads no images with any status, and name no file."""
        if fault.kind in ("request", "unknown_model", "temporary", "no_tools"):
            sign = MENTIONS_FILES if fault.kind == "request" else BLAMES_FILES
            if sign.search(fault.detail) and (files := media_of(request.messages)):
                fault.kind, fault.files = "files", files

    def _avoid(self, fault: Fault, request: Request, style: Style, body: Body) -> Style | None:
        """The style to try again in at once, if the server refused something that can go."""
        if self._adapt(fault, body.opening) or self._drop_default(fault, body.opening):
            return style
        about_schemas = ABOUT_SCHEMAS.search(fault.detail)
        plainer = []
        if fault.kind == "request" or (about_schemas and fault.kind in ("temporary", "no_tools")):
            plainer.append(style._replace(constrained=False))
        if fault.kind == "request" and about_schemas:
            plainer.append(style._replace(dialect=schemas.MINIMAL))
        for other in plainer:
            if self._body(request, other).opening != body.opening:
                return other
        if fault.kind != "no_tools" or style.as_json or self.tool_mode == "native":
            return None
        log.info("model=%s has no tool calling: using tool_mode=json", self.name)
        self.tool_mode = "json"
        return style._replace(as_json=True, constrained=True)

    def _drop_default(self, fault: Fault, sent: bytes) -> bool:
        """Stop sending an optional field of our own that the server does not know."""
        for name in {"cache_control", "stream_options"} - self._given:
            # Our fields come before the tools, whose schemas could use the same word.
            was_sent = f'"{name}":'.encode() in sent.partition(b'"tools":[')[0]
            if fault.kind == "request" and name in fault.detail and was_sent:
                self._configure(self._settings | {name: None})
                return True
        return False

    def _finish(
        self, reader: ReplyReader, failed: list[ReplyReader], request: Request, style: Style
    ) -> Reply:
        text, usage = "".join(reader.text), self._bill(reader, *failed)
        if reader.refusal:
            return Reply(text, usage=usage, model=self.name, refusal=True)
        unpriced = usage.cost_usd is None and self._provider.reports_cost
        if request.metered and (unpriced or not reader.usage.tokens):
            raise ModelError(f"{self.name}: {_UNMETERED}")
        if reader.problem:  # Neither half a call nor half of the reasoning can be used.
            return Reply(text, usage=usage, model=self.name, problem=reader.problem)
        native = {self.protocol: reader.native} if reader.native else None
        calls = tuple([schemas.as_declared(c, request.tools, style.dialect) for c in reader.calls])
        reply = Reply(text, calls, usage, self.name, native)
        enveloped = style.as_json and json_mode.applies(request)
        return json_mode.read(reply, request) if enveloped else reply

    def _rejected(self, fault: Fault, attempts: list[ReplyReader]) -> Reply:
        said, usage = fault.detail, self._bill(*attempts)
        if fault.kind == "refusal":
            return Reply(said, usage=usage, model=self.name, refusal=True)
        problem = f"The provider refused your reply ({said}). Correct it and try again."
        return Reply(usage=usage, model=self.name, problem=problem)

    # The address and the key, read on first use.

    def _connect(self, streamed: bool) -> "Endpoint":
        if self._in_price_table and not self._price:
            in_thread(self._listing)  # The table loads while the first request is on its way.
        self._endpoints[streamed] = self._endpoint(lambda base: self._path(base, streamed))
        return self._endpoints[streamed]

    def _endpoint(self, path: Callable[[str], str], timeout: Timeout | None = None) -> "Endpoint":
        from sureloop.models.transport import Endpoint

        try:
            return Endpoint(self._provider.base_url(self.model), path, timeout or self._timeout)
        except ValueError:
            check = " and ".join([*self._provider.url_variables, "the proxy variables"])
            raise ModelError(f"{self.name}: {BAD_URL} Check {check}.") from None

    async def _authorize(self) -> dict[str, str]:
        if callable(self._api_key):
            key = await invoke(self._api_key)
        elif self._headers:
            return self._headers
        else:
            key = self._api_key or first_set(self._provider.key_variables)
        if not isinstance(key, str) or not re.fullmatch(r"\s*[!-~]*\s*", key):
            raise ModelError(f"{self.name}: the key is not one word of ASCII. {self._key_advice}")
        key = key.strip()
        if not key and self._provider.needs_key:
            raise ModelError(f"{self.name}: there is no API key. {self._key_advice}")
        headers = {"content-type": "application/json", **self._default_headers}
        if key and self._provider.key_header != "authorization" and not callable(self._api_key):
            headers[self._provider.key_header] = key
        elif key:
            headers["authorization"] = f"Bearer {key}"
        self._headers = headers | self._extra_headers
        return self._headers

    @property
    def _key_advice(self) -> str:
        if self._api_key or not self._provider.key_variables:
            return "Pass a valid key as api_key=."
        return f"Set {self._provider.key_variables[0]} to a valid key."

    # Prices and the context window.

    @property
    def context_tokens(self) -> int | None:
        """How many tokens a request and its reply may hold together, if that is known."""
        return self._context_tokens or self._known_context_tokens()

    @context_tokens.setter
    def context_tokens(self, tokens: int | None) -> None:
        self._context_tokens = require_context_tokens(tokens)
        self._configure(self._settings)

    def _known_context_tokens(self) -> int | None:
        listing = self._listing()
        return listing.context_tokens if listing else None

    @property
    def priced(self) -> bool:
        """Whether replies carry a cost, which `Limits.cost_usd` needs."""
        return bool(self._price or self._provider.reports_cost or self._listing())

    @cached_property
    def _in_price_table(self) -> bool:
        provider = self._provider
        remote = provider.name not in ("local", "ollama") and provider.url.startswith("https:")
        return provider.prices is not None or remote

    def _listing(self) -> prices.Listing | None:
        if not self._in_price_table:
            return None
        listed_as = self._provider.prices
        url = self._provider.url if listed_as is None else None
        return prices.listed(self.model, listed_as or None, url)

    def _bill(self, attempt: ReplyReader, *earlier: ReplyReader) -> Usage:
        """The user's price comes first, then the cost that the provider reports, then the table."""
        usage = attempt.usage
        if price := self._price or (usage.cost_usd is None and self._listing()):
            usage = replace(usage, cost_usd=price.cost(usage, attempt.hour_cache_tokens))
        for other in earlier:
            if other.usage.tokens:
                usage += self._bill(other)
        return usage

    # Errors.

    def _secrets(self, endpoint: "Endpoint", headers: dict[str, str]) -> list[str]:
        """The key of one attempt, and the user's own headers and query, which may hold one too."""
        public = ("content-type", "anthropic-beta", *self._default_headers)
        sent = [v.removeprefix("Bearer ") for name, v in headers.items() if name not in public]
        return [*sent, *endpoint.url.query.values()]

    def _explain(self, fault: Fault, endpoint: "Endpoint") -> ModelError:
        if fault.kind != "key":
            return explain(fault, self.name, self._provider, endpoint.origin)
        # The server's words are left out, because they often repeat part of the key.
        has_key = self._api_key or first_set(self._provider.key_variables)
        cause = "refused the API key" if has_key else "wants an API key"
        self._headers = {}  # A corrected key is read on the next request.
        return ModelError(f"{self.name}: {endpoint.origin} {cause}. {self._key_advice}")
