"""Tell people in Slack, Teams, email and elsewhere that a run is waiting for them."""

import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, urlsplit

from sureloop import Pending, Run, SureloopError, UsageError
from sureloop.errors import needs_extra
from sureloop.text import shorten, visible

with needs_extra("notify"):
    import apprise

__all__ = ["Notifier"]

MAX_SUMMARY_CHARS = 500
MAX_REMEMBERED = 10_000

_NEEDS = {"approval": "needs approval", "unknown_outcome": "is in doubt"}
_TALKATIVE_LOGGERS = ("apprise", "urllib3", "requests", "oauthlib")

# What chat and mail programs turn into a mention or a link, and what is sent in its place.
# Escaping would not do: every service has its own rules, and most also link a bare domain.
_INERT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[<\[]", "("),  # Slack's <!here>, Teams' <at>, HTML, and Markdown's [text](url).
        (r"[>\]]", ")"),
        (r"[@\uff20]", "(at)"),
        (r"[&#](?=[\w#])", r"\g<0> "),  # HTML entities and channel names.
        (r"(?<=[^\W\d]):(?=\S)|:(?=/)", "(:)"),  # A URL's scheme, but not a time of day.
        (r"(?<=\S)\.(?=[^\W\d]\w)", "(.)"),  # A domain, but not an amount.
        (r"(?<=\d)\.(?=\d+\.\d+\.\d)", "(.)"),  # An IP address.
        (r"([/\\])(?=\1)", r"\1 "),  # //host and \\host.
    ]
]


class Notifier:
    """An `on_pending` function that sends a notice to each of some Apprise URLs.

    The notice has the call's summary, and a link to its run if `console` is the console's address.
    It raises if any channel fails or takes over `timeout` seconds, so that it is called again.
    """

    def __init__(self, *urls: str, console: str | None = None, timeout: float = 20) -> None:
        if not urls:
            raise UsageError('Give at least one URL, as in Notifier("slack://TOKEN/#approvals").')
        if isinstance(timeout, bool) or not (
            isinstance(timeout, int | float) and 0 < timeout < 1e6
        ):
            raise UsageError("timeout must be a positive number of seconds.")
        self._channels = [_channel(number, url) for number, url in enumerate(urls, 1)]
        self._console = None if console is None else _console_address(console)
        self._timeout = timeout
        # A retry skips the channels that worked, so that one dead channel does not flood the rest.
        self._failed: dict[tuple[object, ...], list[int]] = {}

    def __call__(self, run: Run[Any], pending: Pending) -> None:
        item = run.id, pending.id, pending.since
        numbers = self._failed.get(item) or range(len(self._channels))
        with ThreadPoolExecutor(len(numbers)) as pool:
            causes = pool.map(lambda n: self._send(self._channels[n], run, pending), numbers)
        failures = {number: cause for number, cause in zip(numbers, causes, strict=True) if cause}
        if not failures:
            self._failed.pop(item, None)
            return
        if len(self._failed) >= MAX_REMEMBERED:
            self._failed.clear()
        self._failed[item] = list(failures)
        listed = ", ".join(f"channel {number + 1} {cause}" for number, cause in failures.items())
        raise SureloopError(f"Could not notify: {listed}. Check the URL and the service.")

    def _send(self, channel: apprise.NotifyBase, run: Run[Any], pending: Pending) -> str | None:
        """Send one notice. Returns what went wrong, if anything did."""
        title = f"{_inert(pending.tool)} {_NEEDS.get(pending.kind, 'asks for a person')}"
        user = f" for {run.user}" if run.user else ""
        texts = [
            pending.summary,
            pending.text if pending.kind == "handoff" else None,
            f"Run {run.id} of {run.agent}{user} is waiting.",
        ]
        lines = [_inert(text) for text in texts if text]
        links = [f"{self._console}/runs/{quote(run.id, safe='')}"] if self._console else []
        if channel.resolve_format("text") == "text":
            body, body_format = "\n".join(lines + links), "text"
        else:  # Converted from plain text, our own link would not be clickable.
            lines = [re.sub(r"[\\`*_]", r"\\\g<0>", line) for line in lines]
            lines += [f"[Open it in the console]({link})" for link in links]
            body, body_format = "\n\n".join(lines), "markdown"
        with _secrets_unlogged():
            sender = apprise.Apprise(channel)
            result = sender.notify(body, title, body_format=body_format, timeout=self._timeout)
        if result:
            return None
        return f"({channel.service_name}) {'timed out' if result.timeout_count else 'failed'}"

    def __repr__(self) -> str:
        return f"<Notifier to {', '.join(str(c.service_name) for c in self._channels)}>"


def _channel(number: int, url: object) -> apprise.NotifyBase:
    with _secrets_unlogged():
        channel = apprise.Apprise.instantiate(url) if isinstance(url, str) else None
    if not isinstance(channel, apprise.NotifyBase):
        raise UsageError(
            f"Notification URL {number} is not a URL that Apprise accepts. "
            "Give a string such as slack://TOKEN/#channel. For a webhook, write "
            "jsons:// in place of https://, or json:// in place of http://."
        )
    return channel


def _console_address(console: object) -> str:
    """The address without its query or password, since those could sign a reader in."""
    try:
        parts = urlsplit(console if isinstance(console, str) else "")
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError("console must be the console's address, as in https://ops.example.com.")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _inert(text: str) -> str:
    """One short line in which nothing can mention a person or become a link."""
    text = visible(shorten(" ".join(text.split()), MAX_SUMMARY_CHARS))
    for pattern, replacement in _INERT:
        text = pattern.sub(replacement, text)
    return text


_sending = ContextVar("sending", default=False)


def _outside_a_notifier(_: logging.LogRecord) -> bool:
    return not _sending.get()


@contextmanager
def _secrets_unlogged() -> Iterator[None]:
    """Drop what Apprise and its HTTP client log here, since they quote the channel's URL."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_TALKATIVE_LOGGERS):
            logging.getLogger(name).addFilter(_outside_a_notifier)
    token = _sending.set(True)
    try:
        yield
    finally:
        _sending.reset(token)
