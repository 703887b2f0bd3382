"""The allow-list: which tools a run may use."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from sureloop.errors import UsageError
from sureloop.text import dumps, loads
from sureloop.tools.controls import is_list_of
from sureloop.tools.declare import HOW_TO_DECLARE, Tool, Toolset


class Toolbox:
    def __init__(self, entries: Iterable[Tool[..., Any] | Toolset], instructions: str = "") -> None:
        self.tools: dict[str, Tool[..., Any]] = {}
        self.toolsets: list[Toolset] = []
        self.instructions = instructions  # What the toolsets have to tell the model.
        for entry in entries:
            if isinstance(entry, Tool):
                if entry.bind:
                    raise UsageError(f"{entry.name} is a method. List it as instance.{entry.name}.")
                if self.tools.setdefault(entry.name, entry) is not entry:
                    raise UsageError(f"Two tools are named {entry.name}. Rename one.")
            elif isinstance(entry, Toolset):
                self.toolsets.append(entry)
            else:
                name = getattr(entry, "__name__", type(entry).__name__)
                raise UsageError(f"{name} is not a tool. Above it, write {HOW_TO_DECLARE}.")
        self.specs = tuple(tool.spec for tool in self.tools.values())
        self.records = {name: _tool_record(tool) for name, tool in self.tools.items()}
        self.record = list(self.records.values())
        self.size = len(dumps(self.record))

    def check_names(self, names: Sequence[str]) -> None:
        if not is_list_of(names, str):
            raise UsageError('tools narrows by name, as in tools=["search"].')
        if not self.toolsets and (unknown := set(names) - set(self.tools)):
            raise UsageError(f"No tool is named {min(unknown)!r}. Choose from: {self.names()}.")

    def names(self) -> str:
        return ", ".join(self.tools) or "none"

    async def narrowed(
        self, allowed: Sequence[str] | None, recorded: list[dict[str, Any]] | None
    ) -> "Toolbox":
        """The tools that are `allowed`, with what each toolset offers now.

        Somebody else's tool is left out if it has appeared or changed since `recorded` was.
        """
        if allowed is None and not self.toolsets:
            return self
        tools = list(self.tools.values())
        for offered in await asyncio.gather(*(each.list_tools() for each in self.toolsets)):
            tools += [t for t in offered if recorded is None or _tool_record(t) in recorded]
        instructions = filter(None, (getattr(each, "instructions", "") for each in self.toolsets))
        kept = (tool for tool in tools if allowed is None or tool.name in allowed)
        return Toolbox(kept, "\n\n".join(instructions))


def _tool_record(tool: Tool[..., Any]) -> dict[str, Any]:
    """A tool as the journal records it."""
    parameters = loads(dumps(tool.schema.json_schema))
    return {"name": tool.name, "description": tool.description, "parameters": parameters}
