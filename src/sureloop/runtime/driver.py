"""The driver: the one process, at any time, that takes a run forward."""

from collections.abc import Awaitable, Callable
from typing import Any

from sureloop.events import Halted, Started
from sureloop.gate.gate import Gate
from sureloop.journal.journal import Journal
from sureloop.messages import Usage
from sureloop.runtime.history import History
from sureloop.runtime.parts import Parts
from sureloop.runtime.sources import Sources
from sureloop.runtime.streams import TextRelay

# Takes the child's agent and journal, the changes to its limits, its first event if it is new,
# and its parent's driver.
DriveChild = Callable[
    [Parts[Any], Journal, dict[str, Any], Started | None, "Driver"], Awaitable[None]
]


class Driver:
    def __init__(
        self,
        agent: Parts[Any],
        gate: Gate,
        parent: "Driver | None" = None,
        drive_child: DriveChild | None = None,
    ) -> None:
        self.agent, self.gate, self.parent, self.drive_child = agent, gate, parent, drive_child
        self.journal, self.state = gate.journal, gate.state
        self.history = History(self.journal)
        gate.find_sources = Sources(self.history).find
        listeners = [o for o in self.journal.observers if o.wants_text and parent is None]
        self.relay = TextRelay(listeners, self.state) if listeners else None

    async def stop_at(self, limit: str) -> None:
        await self._halt(Halted(status="stopped", reason=limit))

    async def fail(self, reason: str, detail: str) -> None:
        await self._halt(Halted(status="failed", reason=reason, detail=detail))

    async def _halt(self, event: Halted) -> None:
        # Children that run at once may each find a reason, and the first is enough.
        await self.journal.append(event, when=lambda: not self.state.halted)

    @property
    def usage(self) -> Usage:
        """What the run has spent, with the children that are at work this moment."""
        return _usage_now(self.journal)

    def spent(self) -> str | None:
        """The limit on spending that this run, or one above it, has reached."""
        tokens, cost_usd = self.state.limits.tokens, self.state.limits.cost_usd
        if tokens is not None and self.usage.tokens >= tokens:
            return "tokens"
        if cost_usd is not None and (self.usage.cost_usd or 0) >= cost_usd:
            return "cost_usd"
        return self.parent.spent() if self.parent else None


def _usage_now(journal: Journal) -> Usage:
    usage = journal.state.own_usage
    for call in journal.state.delegations:
        child, noted = journal.children.get(call.child or ""), call.delegated
        if child and len(child.state.events) > (noted.child_seq if noted else 0):
            usage += _usage_now(child)
        elif noted:
            usage += noted.usage
    return usage
