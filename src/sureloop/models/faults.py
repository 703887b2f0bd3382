"""What went wrong with a request, read from the many shapes that providers' errors take."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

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
    "request",
]

# Providers share no codes, so these match an error's code, type and message together.
_SIGNS: dict[Kind, str] = {
    "bad_call": r"tool_use_failed|error parsing tool call",
    "key": r"invalid_api_key|authentication_error|(incorrect|invalid|valid) api.key"
    r"|api.key (is )?(not valid|invalid|expired)",
    "quota": r"insufficient_quota|credit.balance|billing_(not_active|error|hard_limit)"
    r"|(spend|usage)_limit_(exceeded|reached)|specified (\w+ )?api usage limits",
    "overflow": r"context_length_exceeded|too_many_prompt_tokens|(prompt|input) (is )?too long"
    r"|max(imum)? (context|prompt) length|exceeds? (the )?(available )?context"
    r"|input token count.{0,40} exceeds",
    "no_tools": r"not support (tool|function)(s| use| call)|no endpoints found that support tool"
    r"|(tools|(tool|function).(use|calling))\W* (is |are )?(not |un)(supported|enabled)"
    r"|enable-auto-tool-choice|tools param requires",
    "refusal": r"content_filter|content_policy_violation",
    "unknown_model": r"model_not_found|invalid.model|not a valid model|model not exist",
}
_STATUSES: dict[int, Kind] = {401: "key", 402: "quota", 404: "unknown_model", 413: "overflow"}
_WEB_PAGE = re.compile(r"\s*<")


@dataclass
class Fault(Exception):
    """One failed attempt. `detail` is the server's own text, so it may hold the key."""

    kind: Kind
    detail: str
    retry_after: float | None = None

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
        fault = Fault(_STATUSES[413] if status == 413 else kind, f"HTTP {status}, an HTML page")
    else:
        try:
            fault = from_error(json.loads(text), status)
        except (ValueError, RecursionError):
            fault = from_error(text, status)
    advice = headers.get("x-should-retry")
    if (advice, fault.kind) == ("true", "request"):
        fault.kind = "temporary"
    elif (advice, fault.kind) == ("false", "temporary"):
        fault.retry_after = float("inf")
    if fault.retry_after is None:
        fault.retry_after = _retry_after(headers)
    return fault


def from_error(body: Any, status: int | None = None) -> Fault:
    """Read an error object. One that arrives inside a successful response has no `status`."""
    if isinstance(body, list) and body:
        body = body[0]
    error = body.get("error") or body if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": error}
    message = as_text(error.get("message") or error.get("detail") or "")
    signs = f"{error.get('code')} {error.get('type')} {error.get('details')} {message[:2000]}"
    detail = f"HTTP {status}: {message}".removesuffix(": ") if status else message or "no reason"
    if status is None:
        stated = [error.get("status_code"), error.get("code")]
        guess = 400 if re.search("invalid_|permission_|not_found", signs) else 500
        status = next((s for s in stated if isinstance(s, int) and 400 <= s < 600), guess)
    if status != 401:
        for kind, sign in _SIGNS.items():
            if re.search(sign, signs, re.IGNORECASE):
                return Fault(kind, detail)
    return Fault(_STATUSES.get(status, "temporary" if _is_temporary(status) else "request"), detail)


def _is_temporary(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    date = parsedate_tz(value)
    return max(mktime_tz(date) - time.time(), 0) if date and date[0] < 10_000 else None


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
