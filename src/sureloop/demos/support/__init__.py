"""A support desk that looks customers up, emails them and changes their subscriptions."""

import re
from pathlib import Path
from typing import Any

from sureloop import Agent, Limits, Run
from sureloop.demos import Demo, Options
from sureloop.demos.support.planner import decide
from sureloop.demos.support.service import Desk
from sureloop.demos.support.tools import AFTER_SEARCH, TOOLS, subscription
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


def in_words(run: Run[Any], answer: str) -> str | None:
    """A small model sometimes answers with a Python dict, such as its own call's arguments."""
    if run.calls and answer.lstrip().startswith(("{'", "[{'", "['")):
        result = str(run.calls[-1].result).removesuffix(f"\n{AFTER_SEARCH}")
        return f"Answer in words, not in Python. Say this:\n{result}"
    return None


def names_everyone(run: Run[Any], answer: str) -> str | None:
    """A short list that was asked for must be whole, and a small model stops after one name."""
    if [call.tool for call in run.calls] != ["search_users"]:
        return None
    names = re.findall(r"^- (.+?) \(", str(run.calls[0].result), re.MULTILINE)
    asked = re.match(r"(?i)(find|list|search for) all\b", run.text)
    if asked and len(names) <= 10 and not all(name in answer for name in names):
        return f"Answer in words, with every name. Say this:\nI found {' and '.join(names)}."
    return None


# It needs a desk: agent.using(deps=Desk.create(folder)).
agent = Agent(
    "support",
    model=Planner(decide),
    instructions=INSTRUCTIONS,
    tools=TOOLS,
    checks=[names_everyone, in_words],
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
