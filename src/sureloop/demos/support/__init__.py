"""A support desk that looks customers up, emails them and changes their subscriptions."""

from pathlib import Path
from typing import Any

from sureloop import Agent, Limits
from sureloop.demos import Demo, Options
from sureloop.demos.support.planner import decide
from sureloop.demos.support.service import Desk
from sureloop.demos.support.tools import TOOLS, subscription
from sureloop.models import Model, Planner

__all__ = ["INSTRUCTIONS", "REQUESTS", "TOOLS", "Desk", "agent", "demo"]

INSTRUCTIONS = (
    "You work at a customer support desk. Use the tools to do what is asked, and nothing more."
    " Then answer briefly with what you found or did."
)
REQUESTS = (
    "Find all premium users with expired subscriptions",
    "Get details for john@co.com and send them a renewal reminder",
    "Cancel the subscription for jane@co.com",
    "Search for users with basic plans",
)

# It needs a desk: agent.using(deps=Desk.create(folder)).
agent = Agent(
    "support",
    model=Planner(decide),
    instructions=INSTRUCTIONS,
    tools=TOOLS,
    limits=Limits(steps=10),
)


class Support(Demo):
    summary = "A support desk that finds customers, emails them and changes subscriptions."
    user = "staff"

    def agent(self, model: Model | str | None, folder: Path, options: Options) -> Agent[Any]:
        desk = Desk.create(folder, fresh=options.fresh)
        return agent.using(model=model or agent.model, deps=desk)

    def requests(self, options: Options) -> tuple[str, ...]:
        return REQUESTS

    def world(self, agent: Agent[Any]) -> dict[str, str]:
        desk: Desk = agent.deps
        customers = {f"database, {c.email}": subscription(c) for c in desk.search()}
        mails = enumerate(desk.outbox(), 1)
        return customers | {f"outbox, email {n} to {mail.to}": mail.text for n, mail in mails}


demo = Support()
