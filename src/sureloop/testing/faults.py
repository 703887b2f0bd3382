"""Faults for any tool or model, and a clock that tests can move."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar, get_args, overload

from sureloop import Tool, clock
from sureloop.errors import ModelError, Unavailable, UsageError
from sureloop.lowlevel import Toolset, invoke
from sureloop.models import Model, Reply, Request, ToolCall, from_string, is_priced, name_of

Kind = Literal["ok", "error", "unavailable", "timeout", "lost_reply", "malformed"]
Fault = Kind | Exception
AnyTool = TypeVar("AnyTool", bound=Tool[..., Any])


@overload
def faulty(target: AnyTool, /, *faults: Fault) -> AnyTool: ...
@overload
def faulty(target: Toolset, /, *faults: Fault) -> Toolset: ...
@overload
def faulty(target: Model | str, /, *faults: Fault) -> Model: ...
def faulty(target: Any, /, *faults: Fault) -> Any:
    """A copy of a tool, a toolset or a model that has these faults, one for each use, then works.

    Only "ok", "lost_reply" and a tool's "malformed" reach the real one. Timeouts come at once.
    """
    for fault in faults:
        if not isinstance(fault, Exception) and fault not in get_args(Kind):
            kinds = ", ".join(get_args(Kind))
            raise UsageError(f"{fault!r} is no fault. Give an exception, or one of: {kinds}.")
    if isinstance(target, Tool):
        return _faulty_tool(target, deque(faults))
    if isinstance(target, Toolset):
        return _FaultyToolset(target, deque(faults))
    model = from_string(target) if isinstance(target, str) else target
    if not hasattr(model, "reply"):
        raise UsageError("faulty takes a tool, a toolset or a model, and then its faults.")
    return _FaultyModel(model, deque(faults))


def _next(faults: deque[Fault]) -> Fault:
    try:
        return faults.popleft()
    except IndexError:
        return "ok"


def _faulty_tool(tool: AnyTool, faults: deque[Fault]) -> AnyTool:
    if tool.child:
        raise UsageError(f"{tool.name} is an agent. Give the faults to its model or its tools.")

    async def fail(fault: Fault, *args: Any) -> object:
        if fault in ("lost_reply", "malformed"):
            await invoke(tool.execute, *args)
        match fault:
            case "malformed":
                return object()  # Fits no return type, since JSON cannot hold it.
            case "timeout" | "lost_reply":
                raise TimeoutError
            case "unavailable":
                raise Unavailable("The service is unavailable (an injected fault).")
        raise fault if isinstance(fault, Exception) else RuntimeError("An injected fault.")

    def execute(*args: Any) -> Any:
        # Not async, so that a blocking tool which outlives its timeout still gives a late result.
        fault = _next(faults)
        return tool.execute(*args) if fault == "ok" else fail(fault, *args)

    broken = copy.copy(tool)
    broken.execute = execute
    return broken


@dataclass
class _FaultyToolset:
    toolset: Toolset
    faults: deque[Fault]

    @property
    def instructions(self) -> str:
        return getattr(self.toolset, "instructions", "")

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        return [_faulty_tool(tool, self.faults) for tool in await self.toolset.list_tools()]


class ModelWrapper:
    """Has the name, the price and the context window of the model inside it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.name = name_of(model)

    @property
    def priced(self) -> bool:
        return is_priced(self.model)

    @property
    def context_tokens(self) -> int | None:
        return getattr(self.model, "context_tokens", None)


class _FaultyModel(ModelWrapper):
    def __init__(self, model: Model, faults: deque[Fault]) -> None:
        super().__init__(model)
        self.faults = faults

    async def reply(self, request: Request) -> Reply:
        fault = _next(self.faults)
        if fault in ("ok", "lost_reply"):
            reply: Reply = await invoke(self.model.reply, request)
            if fault == "ok":
                return reply
        if isinstance(fault, Exception):
            raise fault
        if fault == "malformed":  # A call that is cut off, or without tools an empty answer.
            cut_off = tuple(ToolCall(spec.name, '{"') for spec in request.tools[:1])
            return Reply(calls=cut_off, model=self.name)
        message = f"An injected fault: {fault}."
        raise ModelError(message, "model_error" if fault == "error" else "model_unavailable")


class Clock:
    """Moves the time that approvals, timers, budgets and keys go by, in this whole process.

    Use it as a context manager, which puts the time back. Timeouts and `Limits.seconds` stay real.
    """

    def __enter__(self) -> Self:
        self._before = clock.offset
        return self

    def __exit__(self, *_: object) -> None:
        clock.offset = self._before
        del self._before

    def now(self) -> float:
        """Unix time, as runs see it."""
        return clock.now()

    def advance(
        self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> None:
        if not hasattr(self, "_before"):
            raise UsageError("Write `with Clock() as clock:`, so that the time is put back.")
        clock.offset += timedelta(days, seconds, minutes=minutes, hours=hours).total_seconds()
