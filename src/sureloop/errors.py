"""What Sureloop raises to the developer, and what tools and models raise to Sureloop."""

import logging
import math
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

log = logging.getLogger("sureloop")

Failure = Literal["model_unavailable", "model_error", "refusal", "context_overflow"]


class SureloopError(Exception):
    """An error whose text is one message that names the cause and the fix."""


class UsageError(SureloopError):
    """The developer's own mistake."""


class UnknownRun(UsageError):
    """The store has no such run."""


class UnknownRef(UsageError):
    """No call waits under that reference, or not yet. The sender should try again."""


class InvalidResult(UsageError):
    """The result given to `complete` does not fit the tool's return type. Nothing was recorded."""


class MissingCode(UsageError):
    """This process lacks the code for a call of the run, so it left the run alone."""


class RunBusy(SureloopError):
    """A live process is driving the run, or another run of its conversation."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # Seconds until takeover, on a store that uses leases.


class DecisionError(SureloopError):
    """A decision that cannot be taken."""


class StoreError(SureloopError):
    """A store that cannot be used."""


class HandedOver(StoreError):
    """The run was copied to another store, and can go on only there."""


class ModelError(Exception):
    """Raised by a model to fail the run. The text is recorded, so it must hold no key."""

    def __init__(self, message: str, reason: Failure = "model_error") -> None:
        super().__init__(message)
        self.reason: Failure = reason


class ToolError(Exception):
    """Raised by a tool: this attempt changed nothing, and the text tells the model why."""

    outcome: ClassVar[Literal["error", "not_found", "denied", "unavailable"]] = "error"


class NotFound(ToolError):
    """What the call names does not exist."""

    outcome = "not_found"


class Denied(ToolError):
    """The service refused this user."""

    outcome = "denied"


class Unavailable(ToolError):
    """A temporary failure, retried with backoff unless the tool is a "write"."""

    outcome = "unavailable"


class InDoubt(Exception):
    """Raised by a tool: the attempt may have taken effect, and the text says what is known."""


class Handoff(Exception):
    """Raised by a tool: nothing was changed, and the run waits for a person's `answer`."""


class Deferred(Exception):
    """Raised by a tool: the work was accepted, and `Agent.complete` brings its result later."""

    kind: ClassVar[Literal["external", "timer"]] = "external"

    def __init__(self, ref: str | None = None, seconds: float = 86_400) -> None:
        if not (ref is None or (isinstance(ref, str) and ref and ref.isprintable())):
            raise UsageError("Deferred: ref must be a string of printable characters.")
        if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
            raise UsageError("Deferred: seconds must be a number, 0 or more.")
        super().__init__(ref, seconds)
        self.ref, self.seconds = ref, seconds


def describe(error: BaseException) -> str:
    """Name an unexpected exception and its place. Its text may hold a secret, so is left out."""
    if os.environ.get("SURELOOP_DEBUG"):
        log.error("unexpected exception", exc_info=error)
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        place = f" at {os.path.basename(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"
    return type(error).__name__ + place


def safe_text(error: BaseException) -> str:
    """What may be shown or logged of any exception: our own errors' text, and no other's."""
    return str(error) if isinstance(error, SureloopError) else describe(error)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that a missing one gives one line."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed. Add Sureloop's [{extra}] extra: "
            f'pip install ".[{extra}]" in its checkout, or "sureloop[{extra}] @ URL" with the '
            "git or file URL that you installed it from."
        ) from None
