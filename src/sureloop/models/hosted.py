"""A model behind HTTP, whatever its protocol: keys, retries, prices and error lines."""

import asyncio
import logging
import re
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sureloop import clock
from sureloop.concurrency import in_thread, invoke
from sureloop.errors import Failure, ModelError, UsageError
from sureloop.messages import Reply, Usage
from sureloop.models import json_mode, prices
from sureloop.models.base import Request
from sureloop.models.faults import Fault, redacted
from sureloop.models.providers import BAD_URL, choose, first_set
from sureloop.models.wire import ReplyReader, Watched
from sureloop.models.writer import RequestWriter

if TYPE_CHECKING:
    from sureloop.models.transport import Endpoint

log = logging.getLogger("sureloop.models")

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 120
_OURS = {"model", "messages", "input", "system", "instructions", "tools", "n"}
_UNMETERED = (
    "the server reported no usage, so the limit on tokens or cost could never be reached. "
    "Have it report usage, or limit steps instead."
)


@dataclass(frozen=True)
class Timeout:
    """Seconds for one attempt: to connect, for the next bytes to arrive, and in all."""

    connect: float = 10
    read: float = 300
    total: float = 600

    def __post_init__(self) -> None:
        if not all(isinstance(s, int | float) and 0 < s < 1e9 for s in vars(self).values()):
            raise UsageError("A model's timeout is a number of seconds above 0, or a Timeout.")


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
    """

    _reader: ClassVar[type[ReplyReader]]
    _home: ClassVar[str] = "openai"
    _default_settings: ClassVar[Mapping[str, Any]] = {}
    _default_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        api_key: str | Callable[[], str | Awaitable[str]] | None = None,
        *,
        timeout: float | Timeout = 600,
        settings: Mapping[str, Any] | None = None,
        tool_mode: Literal["auto", "native", "json"] = "auto",
        price: prices.Price | tuple[float, float] | None = None,
        retries: int = 3,
        headers: Mapping[str, str] | None = None,
        provider: str | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise UsageError("Give the model's name, as in ollama:qwen3.")
        if tool_mode not in ("auto", "native", "json"):
            raise UsageError(f'tool_mode is "auto", "native" or "json", not {tool_mode!r}.')
        if not isinstance(retries, int) or retries < 0:
            raise UsageError("retries is a whole number, 0 or more.")
        if taken := _OURS.intersection(settings or ()):
            raise UsageError(f"Remove {min(taken)!r} from settings: the agent sets it.")
        if not (isinstance(api_key, str | None) or callable(api_key)):
            raise UsageError("api_key is a string, or a function that gives one.")
        pairs = (headers or {}).items()
        if not all(isinstance(v, str) and f"{k}{v}".isprintable() for k, v in pairs):
            raise UsageError("Each header's value is one line of text.")
        if isinstance(price, tuple | list) and 2 <= len(price) <= 4:
            price = prices.Price(*price)
        if not isinstance(price, prices.Price | None):
            raise UsageError("Give price=(input, output), in US dollars for a million tokens.")
        self._provider = choose(provider, base_url, self._home)
        self.model = model
        self.name = f"{self._provider.name}:{model}"
        self.tool_mode = tool_mode
        self._price = price
        self._api_key = api_key
        self._retries = retries
        self._timeout = timeout if isinstance(timeout, Timeout) else Timeout(total=timeout)
        self._extra_headers = {name.lower(): value for name, value in pairs}
        self._endpoint: Endpoint | None = None
        self._headers: dict[str, str] = {}
        try:
            self._configure(
                {**self._default_settings, **self._provider.settings, **(settings or {})}
            )
        except (TypeError, ValueError):
            raise UsageError("settings must hold only JSON values.") from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    def _path(self, base: str) -> str:
        """The path to post to, given the base URL's."""

    def _adapt(self, fault: Fault, sent: bytes) -> bool:
        """Change later requests so as to avoid `fault`, and say whether to try again.

        `sent` is the start of the request, with every field but the history.
        """
        return False

    # Asking.

    @property
    def is_plain(self) -> bool:
        """Whether `reply` awaits no code of the user's, and so surely heeds a cancellation."""
        return getattr(self.reply, "__func__", None) is Hosted.reply and not callable(self._api_key)

    async def reply(self, request: Request) -> Reply:
        """Ask for the next reply, and again after a failure that may pass."""
        endpoint = self._endpoint or self._connect()
        sink = Watched(request.stream) if request.stream else None
        wasted: list[Usage] = []  # Attempts that broke are billed too.
        retries = 0
        while True:
            as_json = self.tool_mode == "json"
            enveloped = as_json and json_mode.applies(request)
            write = sink.write if sink else None
            reader = self._reader(
                json_mode.listen(write, request) if write and enveloped else write
            )
            body = self._body(request, as_json)
            headers = await self._authorize()
            try:
                await endpoint.post(headers, body, reader)
            except Fault as fault:
                fault.detail = redacted(fault.detail, self._secrets(endpoint, headers)).rstrip(".")
                if sink:
                    sink.discard()
                wasted.append(reader.usage)
                if fault.kind in ("bad_call", "refusal"):
                    return self._rejected(fault, wasted)
                if self._switch_to_json(fault, as_json) or self._adapt(fault, body.opening):
                    continue
                wait = fault.retry_after
                if wait is None:
                    wait = clock.backoff(retries, FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
                allowed = min(MAX_RETRY_AFTER_SECONDS, request.deadline - time.monotonic())
                if not fault.temporary or retries == self._retries or wait >= allowed:
                    raise self._explain(fault, endpoint) from None
                retries += 1
                log.info("model=%s retry=%d wait=%.2fs", self.name, retries, wait)
                await asyncio.sleep(wait)
            else:
                if request.metered and not (reader.usage.tokens or reader.refusal):
                    raise ModelError(f"{self.name}: {_UNMETERED}")
                reply = self._finish(reader, wasted)
                if enveloped:
                    reply = json_mode.read(reply, request)
                if sink and not sink.written and reply.text and not reply.problem:
                    sink.write(reply.text)
                return reply

    def _switch_to_json(self, fault: Fault, as_json: bool) -> bool:
        if fault.kind != "no_tools" or as_json or self.tool_mode == "native":
            return False
        log.info("model=%s has no tool calling: using tool_mode=json", self.name)
        self.tool_mode = "json"
        return True

    def _finish(self, reader: ReplyReader, wasted: list[Usage]) -> Reply:
        text, usage = "".join(reader.text), self._bill(reader.usage, *wasted)
        if reader.refusal:
            return Reply(text, usage=usage, model=self.name, refusal=True)
        if reader.problem:  # Half a call must not run, and half a thought cannot go back.
            return Reply(text, usage=usage, model=self.name, problem=reader.problem)
        native = {self.protocol: reader.native} if reader.native else None
        return Reply(text, tuple(reader.calls), usage, self.name, native)

    def _rejected(self, fault: Fault, spent: list[Usage]) -> Reply:
        said, usage = fault.detail, self._bill(*spent)
        if fault.kind == "refusal":
            return Reply(said, usage=usage, model=self.name, refusal=True)
        problem = f"The provider refused your reply ({said}). Correct it and try again."
        return Reply(usage=usage, model=self.name, problem=problem)

    # The address and the key, read on first use.

    def _connect(self) -> "Endpoint":
        from sureloop.models.transport import Endpoint

        try:
            self._endpoint = Endpoint(self._provider.base_url(), self._path, self._timeout)
        except ValueError:
            check = " and ".join([*self._provider.url_variables, "the proxy variables"])
            raise ModelError(f"{self.name}: {BAD_URL} Check {check}.") from None
        if self._in_price_table:  # The table loads while the first request is on its way.
            in_thread(self._pricer)
        return self._endpoint

    async def _authorize(self) -> dict[str, str]:
        if callable(self._api_key):
            key = await invoke(self._api_key)
        elif self._headers:
            return self._headers
        else:
            key = self._api_key or first_set(self._provider.key_variables)
        if not isinstance(key, str) or not re.fullmatch(r"\s*[!-~]*\s*", key):
            raise ModelError(f"{self.name}: the key is not one word of ASCII. {self._key_mend}")
        key = key.strip()
        if not key and self._provider.needs_key:
            raise ModelError(f"{self.name}: there is no API key. {self._key_mend}")
        headers = {"content-type": "application/json", **self._default_headers}
        if key and self._provider.key_header != "authorization" and not callable(self._api_key):
            headers[self._provider.key_header] = key
        elif key:
            headers["authorization"] = f"Bearer {key}"
        self._headers = headers | self._extra_headers
        return self._headers

    @property
    def _key_mend(self) -> str:
        if self._api_key or not self._provider.key_variables:
            return "Pass a valid key as api_key=."
        return f"Set {self._provider.key_variables[0]} to a valid key."

    # Prices.

    @property
    def priced(self) -> bool:
        """Whether replies carry a cost, which `Limits.cost_usd` needs."""
        return self._pricer() is not None

    @cached_property
    def _in_price_table(self) -> bool:
        provider = self._provider
        remote = provider.name not in ("local", "ollama") and provider.url.startswith("https:")
        return not self._price and (provider.prices is not None or remote)

    def _pricer(self) -> prices.Pricer | None:
        if not self._in_price_table:
            return self._price.cost if self._price else None
        listed_as = self._provider.prices
        url = self._provider.url if listed_as is None else None
        return prices.listed(self.model, listed_as or None, url)

    def _bill(self, usage: Usage, *more: Usage) -> Usage:
        if cost := self._pricer():
            usage = replace(usage, cost_usd=cost(usage))
        for other in more:
            if other.tokens:
                usage += self._bill(other)
        return usage

    # Errors.

    def _secrets(self, endpoint: "Endpoint", headers: dict[str, str]) -> list[str]:
        """The key of one attempt, and the user's own headers and query, which may hold one too."""
        public = ("content-type", "anthropic-beta", *self._default_headers)
        sent = [v.removeprefix("Bearer ") for name, v in headers.items() if name not in public]
        return [*sent, *endpoint.url.query.values()]

    def _explain(self, fault: Fault, endpoint: "Endpoint") -> ModelError:
        """One line with the cause and the mend."""
        provider, said, at = self._provider, fault.detail, endpoint.origin
        reason: Failure = "model_unavailable" if fault.temporary else "model_error"
        match fault.kind:
            case "key":  # The server's words are left out: they often repeat part of the key.
                has_key = self._api_key or first_set(provider.key_variables)
                cause = "refused the API key" if has_key else "wants an API key"
                line = f"{at} {cause}. {self._key_mend}"
                self._headers = {}  # A mended key is read on the next request.
            case "quota":
                line = f"the account is out of credit ({said}). Add credit or raise its limit."
            case "unknown_model":
                line = f"{at} has no such model ({said}). {provider.unknown_model}"
            case "overflow":
                reason = "context_overflow"
                line = f"the request is too long ({said}). Send less, or use a larger model."
            case "no_tools":
                line = f'the model cannot call tools ({said}). Use another, or tool_mode="json".'
            case "unreachable":
                line = f"cannot reach {at} ({said}). {provider.unreachable}"
            case "temporary":
                line = f"{at} is unavailable ({said}). Try again later."
            case "address":
                check = "".join(f" ({name})" for name in provider.url_variables)
                line = f"{at} did not answer as a model API ({said}). Check the base URL{check}."
            case _:
                line = f"the request was refused ({said}). Check the model and its settings."
        return ModelError(f"{self.name}: {line}", reason)
