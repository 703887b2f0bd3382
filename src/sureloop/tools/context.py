"""What the application knows of a call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from sureloop.calls import Call

DepsT = TypeVar("DepsT", covariant=True, default=Any)


@dataclass(frozen=True, kw_only=True)
class Context(Generic[DepsT]):
    """Given to tools and to the functions that guard them. The model neither sees nor sets it."""

    run_id: str = ""
    key: str = ""  # Unique to the call, and the same on every attempt.
    attempt: int = 1
    user: str | None = None
    metadata: Any = field(default_factory=dict)
    deps: DepsT = None  # type: ignore[assignment]
    calls: Sequence[Call] = ()
    untrusted: bool = False  # The model has read text that a stranger wrote.
