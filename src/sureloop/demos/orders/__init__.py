"""Order status from a real HTTP service, with an answer that cannot stray from what it said."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sureloop import Agent, Limits, Run
from sureloop.demos import Demo, Options
from sureloop.demos.orders.answer import Answer, true_to_the_journal
from sureloop.demos.orders.cases import table
from sureloop.demos.orders.planner import decide
from sureloop.demos.orders.service import OrderService
from sureloop.demos.orders.tools import Shop, change_address, order_status
from sureloop.models import Model, Planner

__all__ = ["Answer", "OrderService", "Shop", "agent", "demo"]

# It needs a shop: agent.using(deps=Shop.connect(OrderService(folder))).
agent = Agent(
    "orders",
    model=Planner(decide),
    instructions="Help the user with the orders that they name. Use a tool for each, then answer."
    " If they give no valid order id, do not guess one: answer with no orders."
    ' For example, "Has my parcel left?" and "Track order 7731" name no valid id, so the answer'
    ' to both is {"orders": []}.',
    tools=[order_status],
    output=Answer,
    checks=[true_to_the_journal],
    limits=Limits(steps=6, seconds=300),
)


class Orders(Demo):
    summary = "Order status from a real HTTP service, through ten fixed cases."
    user = "ann"
    accepts = ("writes",)

    def agent(self, model: Model | str | None, folder: Path, options: Options) -> Agent[Any]:
        return agent.using(
            model=model or agent.model,
            deps=Shop.connect(OrderService(folder, fresh=options.fresh)),
            tools=[order_status, change_address] if options.writes else [order_status],
        )

    async def cases(self, agent: Agent[Any], say: Callable[[str], object]) -> bool:
        return await table(agent.using(tools=[order_status]), self.user, say)

    def requests(self, options: Options) -> list[str]:
        changes = [
            "Change the address of order A-101 to 5 Harbour Road, Whitby",
            "Send order A-107 to 9 Castle Street, York",  # The service loses this reply.
        ]
        return changes if options.writes else []

    def present(self, run: Run[Any]) -> str | None:
        return str(Answer.model_validate(run.output)) if run.status == "done" else None

    def world(self, agent: Agent[Any]) -> dict[str, str]:
        addresses = agent.deps.service.addresses()
        return {f"address of {order_id}": address for order_id, address in addresses.items()}


demo = Orders()
