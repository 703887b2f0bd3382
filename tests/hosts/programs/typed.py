"""Users' code for type checkers. They must object to each line marked "wrong", and to no other."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from sureloop import Agent, Approval, Budget, Call, Context, Limits, Run, ask_person, tool
from sureloop.events import TextDelta
from sureloop.models import Planner, call
from sureloop.testing import Scripted


class Out(BaseModel):
    cents: int


@dataclass
class Books:
    balance: int


@tool(
    effect="write",
    approval=Approval(describe=lambda ctx, args: f"Pay {args.cents}", editable=["cents"]),
    budgets=[Budget("all", 1000, amount=lambda ctx, args: args.cents)],
)
async def pay(cents: int, ctx: Context[Books]) -> int:
    assert_type(ctx.deps, Books)
    print(ctx.deps.balanse)  # wrong
    return ctx.deps.balance - cents


@tool(effect="read")
def untyped_deps(ctx: Context) -> str:
    return str(ctx.deps.anything)


def permit(ctx: Context[Books], args: Any) -> bool:
    return ctx.deps.balance > 0


class Desk:
    @tool(effect="read", permit=permit)
    def look(self, order: str) -> str:
        return order


tool(effect="wirte")  # wrong
assert_type(Desk().look("A-1"), str)
Desk().look(7)  # wrong

plain = Agent("desk", model=Planner(lambda request: call("pay")), tools=[pay, Desk().look])
typed = Agent("desk", model=Scripted(), tools=[untyped_deps, ask_person], output=Out)
either = Agent("desk", model="ollama:qwen3", tools=[plain.as_tool("Ask.")], output=Out | str)
listed = Agent("desk", output=list[Out])
chosen = Agent("desk", output=Literal["yes", "no"])
Agent("desk", modle="ollama:qwen3")  # wrong
Limits(stpes=3)  # wrong

assert_type(plain.run_sync("Hi").result(), str)
assert_type(typed.run_sync("Hi").result(), Out)
assert_type(either.run_sync("Hi").result(), Out | str)
assert_type(listed.run_sync("Hi").result(), list[Out])
assert_type(chosen.run_sync("Hi").result(), Literal["yes", "no"])

assert_type(plain.using(output=Out), Agent[Out])
assert_type(plain.using(output=Out | None, deps=Books(1)), Agent[Out | None])
assert_type(typed.using(model="ollama:qwen3", store=":memory:"), Agent[Out])
plain.using(modle="ollama:qwen3")  # wrong
plain.using(output=Out, modle="ollama:qwen3")  # wrong
plain.using(limits=3)  # wrong

assert_type(typed.approve_sync("run", ["a", "b"], by="ann"), Run[Out])
assert_type(typed.runs_sync(status="waiting"), list[Run[Out]])
assert_type(typed.calls_sync(tool="pay"), list[Call])
typed.run_sync("Hi", usr="ann")  # wrong
typed.approve_sync("run", "a")  # wrong
typed.runs_sync(status="wating")  # wrong


async def main() -> None:
    assert_type(await pay(5, Context(deps=Books(9))), int)
    await pay("5", Context(deps=Books(9)))  # wrong
    assert_type((await typed.run("Hi", user="ann")).output, Out | None)
    typed.stream("Hi", usr="ann")  # wrong
    async for item in typed.stream("Hi", user="ann"):
        if isinstance(item, TextDelta):
            assert_type(item.text, str)
        elif isinstance(item, Run):
            assert_type(item.result(), Out)
