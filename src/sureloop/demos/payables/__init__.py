"""An accounts-payable assistant, with the controls that a finance team asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sureloop import Agent, Limits
from sureloop.demos import Demo, Options
from sureloop.demos.payables.cases import run_cases
from sureloop.demos.payables.planner import decide
from sureloop.demos.payables.service import Books, dollars
from sureloop.demos.payables.tools import TOOLS
from sureloop.demos.payables.webhook import settle_transfers
from sureloop.models import Model, Planner

__all__ = ["TOOLS", "Books", "agent", "demo", "settle_transfers"]

# It needs books: agent.using(deps=Books.create(folder)).
agent = Agent(
    "payables",
    model=Planner(decide),
    instructions="You work in accounts payable. To pay an invoice, read its email, look up its"
    " purchase order, and pay it. Then answer briefly with what happened.",
    tools=TOOLS,
    limits=Limits(steps=8),
)


class Payables(Demo):
    summary = "Accounts payable: five ways to pay wrongly, and the controls that stop them."
    user = "ann"

    def agent(self, model: Model | str | None, folder: Path, options: Options) -> Agent[Any]:
        books = Books.create(folder, fresh=options.fresh)
        return agent.using(model=model or agent.model, deps=books)

    async def cases(self, agent: Agent[Any], say: Callable[[str], object]) -> bool:
        if not isinstance(agent.model, Planner):
            say("The cases need an assistant that makes each mistake, so the planner plays them.")
        return await run_cases(agent.using(model=Planner(decide)), say)

    def requests(self, options: Options) -> list[str]:
        return ["Pay invoice I-104"]

    async def deliver_results(self, agent: Agent[Any]) -> None:
        await settle_transfers(agent)

    def world(self, agent: Agent[Any]) -> dict[str, str]:
        return {
            f"invoice {t['invoice']}": f"{dollars(t['cents'])} to {t['account']}, {t['status']}"
            for t in agent.deps.transfers()
        }


demo = Payables()
