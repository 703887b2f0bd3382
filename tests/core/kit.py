"""A small shop whose tools leave a ledger, and a check of what models are sent."""

import asyncio

from sureloop import Agent, NotFound, tool
from sureloop.models import Reply, Results, UserMessage
from sureloop.testing import Scripted


class Shop:
    def __init__(self, store=None, **write_options):
        self.store, self.ledger = store, []

        @tool(effect="read")
        async def look(order: str) -> str:
            """Look an order up."""
            if order == "missing":
                raise NotFound("No such order.")
            return f"{order} is on its way"

        @tool(**{"effect": "write", **write_options})
        async def refund(order: str, cents: int = 500) -> str:
            """Refund an order."""
            if order == "missing":
                raise NotFound("No such order.")
            self.ledger.append((order, cents))
            return "refunded"

        self.tools = [look, refund]

    def agent(self, *replies, name="shop", **parts):
        parts = {"tools": self.tools, "store": self.store, **parts}
        return Agent(name, model=Scripted(*replies), **parts)


def outcomes(run):
    return [call.outcome for call in run.calls]


def told(agent):
    """The results in the model's last request."""
    messages = agent.model.requests[-1].messages
    return [result.text for m in messages if isinstance(m, Results) for result in m.results]


def assert_valid(messages):
    assert isinstance(messages[0], UserMessage)
    for before, message in zip([None, *messages], [*messages, None], strict=True):
        calls = before.calls if isinstance(before, Reply) else ()
        answered = tuple(r.call for r in message.results) if isinstance(message, Results) else ()
        assert calls == answered


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (value := await condition()):
            await asyncio.sleep(0.01)
    return value
