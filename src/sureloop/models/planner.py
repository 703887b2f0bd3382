"""A deterministic function in the model's place."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from sureloop.concurrency import invoke
from sureloop.errors import ModelError, UsageError
from sureloop.messages import Reply, ToolCall, Usage
from sureloop.models.base import Request


@dataclass(frozen=True)
class Planner:
    """Asks `decide(request)` for each step, and treats what it returns as a model's proposal.

    `decide` returns `call(tool, **args)`, a list of those, or the answer: text or a Pydantic model.
    """

    decide: Callable[[Request], Any]
    timeout: float | None = 30

    name = "planner"
    priced = True

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float | None):
            raise UsageError("A planner's timeout is a number of seconds, such as 30.")

    async def reply(self, request: Request) -> Reply:
        limit = asyncio.timeout(self.timeout)
        try:
            async with limit:
                return as_reply(await invoke(self.decide, request), self.name)
        except TimeoutError:
            if not limit.expired():  # The function raised this itself.
                raise
            message = f"The planner did not decide within {self.timeout:g} s."
            raise ModelError(message, "model_unavailable") from None


def as_reply(action: object, model: str) -> Reply:
    """Turn what a planner or a script gives into a reply, which is unusable if it is no action."""
    free = Usage(cost_usd=0)
    if isinstance(action, Reply):
        return action
    if isinstance(action, BaseModel):
        action = action.model_dump_json(by_alias=True)
    if isinstance(action, str):
        return Reply(action, usage=free, model=model)
    calls = tuple(action) if isinstance(action, list | tuple) else (action,)
    if all(
        isinstance(c, ToolCall) and isinstance(c.tool, str) and isinstance(c.arguments, str)
        for c in calls
    ):
        return Reply(calls=calls, usage=free, model=model)
    problem = "That is no action. Give call(tool, **args), a list of calls, or the answer."
    return Reply(usage=free, model=model, problem=problem)
