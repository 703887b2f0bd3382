"""What went wrong with a request, read from the many shapes that providers' errors take."""

import contextlib
import json
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sureloop.errors import Failure, ModelError
from sureloop.files import File
from sureloop.models.providers import Provider
from sureloop.text import as_text, shorten, visible

Kind = Literal[
    "temporary",
    "unreachable",
    "key",
    "quota",
    "unknown_model",
    "overflow",
    "no_tools",  # The model has no tool calling of its own.
    "bad_call",  # The provider refused what the model wrote, and the model can correct it.
    "refusal",
    "address",  # Whatever answered is not this API.
    "files",  # The model cannot read an image or a PDF.
    "too_large",  # The reply passed one of our limits.
    "request",
]

# Providers share no codes, so these match an error's code, type and message together.
_SIGNS: dict[Kind, str] = {
    "bad_call": r"tool_use_failed|output_parse_failed|json_validate_failed|error parsing tool call",
    "key": r"invalid_api_key|authentication_error|(incorrect|invalid|valid) api.key"
    r"|api.key (is )?(not valid|invalid|expired)|(bearer|security) token.{0,40} (invalid|expired)",
    "quota": r"insufficient_quota|credit.balance|billing_(not_active|error|hard_limit)"
    r"|(spend|usage)_limit_(exceeded|reached)|specified (\w+ )?api usage limits",
    # A limit for each minute is worded much like an overflow, and Groq gives it status 413.
    "temporary": r"rate_limit|per.min|capacity_exceeded|throttl",
    "overflow": r"context_length_exceeded|too_many_prompt_tokens|(prompt|input) (is )?too long"
    r"|max(imum)? (context|prompt) length|exceeds? (the )?(model's )?(available )?context"
    r"|input token count.{0,40} exceeds|reduce the length of the messages|exceed_context_size"
    r"|(longer|greater) than the (model's )?context",
    "no_tools": r"not support (tool|function)(s| use| call)|no endpoints found that support tool"
    r"|(tools|(tool|function).(use|calling))\W* (is |are )?(not |un)(supported|enabled)"
    r"|enable-auto-tool-choice|tools param requires",
    "refusal": r"content_filter|content_policy_violation|input was flagged",
    "unknown_model": r"model_not_found|invalid.model|not a valid model|model not exist",
}
_STATUSES: dict[int, Kind] = {401: "key", 402: "quota", 404: "unknown_model", 413: "overflow"}
_DAILY_LIMIT = re.compile(r"per.?day", re.IGNORECASE)
_STATED_WAIT = re.compile(
    r"(?:retryDelay\W+|(?:try again|retry) in )(?:(\d+)m(?!s))?(\d+(?:\.\d+)?)(m?s)\b"
)
_FILE = r"\b(image|vision|multi.?modal|pdf|file|document|media)"
# Any mention of a file explains a refused request. Other errors need clearer words than that.
MENTIONS_FILES = re.compile(
    rf"{_FILE}|input_(image|file)|mime|content\W+must be a string", re.IGNORECASE
)
BLAMES_FILES = re.compile(
    rf"support.{{0,20}}{_FILE}|{_FILE}.{{0,30}}(support|input)", re.IGNORECASE
)
ABOUT_SCHEMAS = re.compile(
    r"schema|grammar|response.?(format|mime)|json.mode|function.?declarations|tools\W\d",
    re.IGNORECASE,
)
_WEB_PAGE = re.compile(r"\s*<")


@dataclass
class Fault(Exception):
    """One failed attempt. `detail` is the server's own text, so it may hold the key."""

    kind: Kind
    detail: str
    retry_after: float | None = None
    files: Sequence[File] = ()

    @property
    def temporary(self) -> bool:
        return self.kind in ("temporary", "unreachable")


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> Fault:
    """Read a response that holds no reply."""
    text = body[:100_000].decode(errors="replace")
    if 300 <= status < 400:
        return Fault("address", f"HTTP {status}, a redirect, which is never followed")
    if _WEB_PAGE.match(text):
        kind: Kind = "temporary" if _is_temporary(status) else "address"
        fault = Fault("overflow" if status == 413 else kind, f"HTTP {status}, an HTML page")
    else:
        try:
            fault = from_error(json.loads(text), status)
        except (ValueError, RecursionError):
            fault = from_error(text, status)
    advice = headers.get("x-should-retry")
    if (advice, fault.kind) == ("true", "request"):
        fault.kind = "temporary"
    if (advice, fault.kind) == ("false", "temporary"):
        fault.retry_after = math.inf
    elif (seconds := _retry_after(headers)) is not None:
        fault.retry_after = seconds
    return fault


def from_error(body: Any, status: int | None = None) -> Fault:
    """Read an error object. One that arrives inside a successful response has no `status`."""
    error = _error_in(body)
    message = as_text(error.get("message") or error.get("detail") or "")
    signs = f"{error.get('code')} {error.get('type')} {str(error.get('details'))[:2000]}"
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and (raw := as_text(metadata.get("raw") or "")[:10_000]):
        # OpenRouter's own message says only that the provider behind it returned an error.
        signs += raw
        with contextlib.suppress(ValueError, RecursionError):
            raw = as_text(_error_in(json.loads(raw)).get("message") or raw)
        message = f"{message}: {raw}"
    signs += f" {message[:2000]}"
    detail = f"HTTP {status}: {message}".removesuffix(": ") if status else message or "no reason"
    if status is None:
        stated = [error.get("status_code"), error.get("code")]
        guess = 400 if re.search("invalid_|permission_|not_found", signs) else 500
        status = next((s for s in stated if isinstance(s, int) and 400 <= s < 600), guess)
    kind = _STATUSES.get(status, "temporary" if _is_temporary(status) else "request")
    if status != 401:
        kind = next((k for k, sign in _SIGNS.items() if re.search(sign, signs, re.I)), kind)
    if kind == "temporary" and _DAILY_LIMIT.search(signs):
        # Gemini states a wait of seconds even then. Another model can still take over.
        return Fault(kind, f"a daily limit was reached, {detail}", math.inf)
    if wait := _STATED_WAIT.search(signs):
        seconds = float(wait[1] or 0) * 60 + float(wait[2]) / (1000 if wait[3] == "ms" else 1)
        return Fault(kind, detail, seconds)
    return Fault(kind, detail)


def _error_in(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    error = body.get("error") or body if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _is_temporary(status: int) -> bool:
    return status in (408, 409, 429, 498) or status >= 500


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    date = parsedate_tz(value)
    return max(mktime_tz(date) - time.time(), 0) if date and date[0] < 10_000 else None


def explain(fault: Fault, model: str, provider: Provider, origin: str) -> ModelError:
    """One line with the cause and the fix."""
    said = fault.detail
    reason: Failure = "model_unavailable" if fault.temporary else "model_error"
    match fault.kind:
        case "files":
            return unreadable(model, fault.files, said)
        case "quota":
            line = f"the account is out of credit ({said}). Add credit or raise its limit."
        case "unknown_model":
            line = f"{origin} has no such model ({said}). {provider.unknown_model}"
        case "overflow":
            reason = "context_overflow"
            line = f"the request is too long ({said}). Send less, or use a larger model."
        case "too_large":
            line = f"the reply was too large ({said}). Limit its tokens, or use another model."
        case "no_tools":
            line = f'the model cannot call tools ({said}). Use another, or tool_mode="json".'
        case "unreachable":
            line = f"cannot reach {origin} ({said}). {provider.unreachable}"
        case "temporary":
            line = f"{origin} is unavailable ({said}). Try again later."
        case "address":
            check = "".join(f" ({name})" for name in provider.url_variables)
            line = f"{origin} did not answer as a model API ({said}). Check the base URL{check}."
        case _:
            line = f"the request was refused ({said}). Check the model and its settings."
    return ModelError(f"{model}: {line}", reason)


def unreadable(model: str, files: Sequence[File], why: str) -> ModelError:
    names = shorten(", ".join(dict.fromkeys(repr(file.name) for file in files)), 200)
    kinds = " and ".join(sorted({"images" if file.is_image else "PDFs" for file in files}))
    return ModelError(
        f"{model}: the model cannot read {names} ({why}). "
        f"Use a model that reads {kinds}, or send the content as text."
    )


def redacted(text: str, secrets: Iterable[str]) -> str:
    """A server's words, fit to record and show: short, plain and with no part of a secret."""
    pieces = set()
    for secret in secrets:
        if len(secret) >= 8:  # Anything shorter is a placeholder, and matches ordinary words.
            pieces |= {secret[at : at + 8] for at in range(len(secret) - 7)} | {secret[-4:]}
        elif secret:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[key]", text)
    words = [
        "[key]" if "***" in word or any(piece in word for piece in pieces) else word
        for word in text[:2000].split()
    ]
    return shorten(visible(" ".join(words)), 400)
