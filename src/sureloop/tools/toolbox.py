"""The allow-list: which tools a run may use."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from sureloop.errors import UsageError
from sureloop.state import State
from sureloop.tools.declare import HOW_TO_DECLARE, Tool, Toolset


class Toolbox:
    def __init__(self, entries: Iterable[Tool[..., Any] | Toolset]) -> None:
        self.tools: dict[str, Tool[..., Any]] = {}
        self.toolsets: list[Toolset] = []
        for entry in entries:
            if isinstance(entry, Tool):
                if self.tools.setdefault(entry.name, entry) is not entry:
                    raise UsageError(f"Two tools are named {entry.name}. Rename one.")
            elif isinstance(entry, Toolset):
                self.toolsets.append(entry)
            else:
                name = getattr(entry, "__name__", type(entry).__name__)
                raise UsageError(f"{name} is not a tool. Above it, write {HOW_TO_DECLARE}.")
        self.specs = tuple(tool.spec for tool in self.tools.values())
        self.record = [_record(tool) for tool in self.tools.values()]

    def check_names(self, names: Sequence[str]) -> None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise UsageError('tools narrows by name, as in tools=["search"].')
        if not self.toolsets and (unknown := set(names) - set(self.tools)):
            raise UsageError(f"No tool is named {min(unknown)!r}. Choose from: {self.names()}.")

    def names(self) -> str:
        return ", ".join(self.tools) or "none"

    async def for_run(self, state: State) -> "Toolbox":
        """Those that the run allows, with what each toolset offers now."""
        allowed = state.started.tools
        if allowed is None and not self.toolsets:
            return self
        tools = list(self.tools.values())
        for offered in await asyncio.gather(*(each.list_tools() for each in self.toolsets)):
            # Somebody else's tool that appeared or changed since the run began is not trusted.
            tools += [t for t in offered if state.tools is None or _record(t) in state.tools]
        return Toolbox(tool for tool in tools if allowed is None or tool.name in allowed)


def _record(tool: Tool[..., Any]) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.spec.parameters}
