"""A model that plays given replies."""

from collections import deque
from typing import Any, Self

from sureloop.errors import UsageError
from sureloop.lowlevel import as_reply, invoke
from sureloop.models import Reply, Request


class ScriptError(UsageError, AssertionError):
    """The run and its script disagree. It passes through the loop, and fails the test."""


class Scripted:
    """Plays each reply once, in order. As a context manager, it fails if any is left over.

    A reply is what a planner returns, a `Reply`, an exception to raise, or a function of the
    request that gives one of those and may assert on it.
    """

    name = "scripted"
    priced = True

    def __init__(self, *replies: Any) -> None:
        self.unused = deque(replies)
        self.requests: list[Request] = []

    async def reply(self, request: Request) -> Reply:
        self.requests.append(request)
        if not self.unused:
            raise ScriptError(
                f"Request {len(self.requests)} was not expected: the script has run out. "
                f"It ends with {request.messages[-1]!r}"
            )
        step = self.unused.popleft()
        if callable(step):
            try:
                step = await invoke(step, request)
            except AssertionError as error:
                raise ScriptError(f"Request {len(self.requests)}: {error}") from error
        if isinstance(step, Exception):
            raise step
        return as_reply(step, self.name)

    def assert_used(self) -> None:
        if self.unused:
            raise ScriptError(f"{len(self.unused)} replies were never used: {list(self.unused)!r}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.assert_used()
