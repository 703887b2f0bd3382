"""What an agent is made of, checked once when it is built."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypedDict

from typing_extensions import TypeForm, TypeVar

from sureloop.arguments import check_types, optional_ids
from sureloop.errors import UsageError
from sureloop.events import Pending
from sureloop.gate.gate import Gate
from sureloop.journal.call import CallState
from sureloop.journal.journal import Journal
from sureloop.journal.observers import OnEvent, as_observers, guarded
from sureloop.journal.run import Run
from sureloop.limits import Limits
from sureloop.models import Model, from_string, is_priced, name_of
from sureloop.stores import Store, StoreSpec, open_store
from sureloop.text import clean, require_id
from sureloop.tools import Context, Tool, Toolset
from sureloop.tools.schema import TypedSchema
from sureloop.tools.toolbox import Toolbox

OutputT = TypeVar("OutputT", default=str)

Check = Callable[[Run[Any], Any], Any]
OnPending = Callable[[Run[Any], Pending], Any]

SMALLEST_CONTEXT_TOKENS = 256


class OtherParts(TypedDict, total=False):
    """What `using` takes besides `output`, which changes the agent's type."""

    name: str
    model: Model | str | None
    tools: Iterable[Tool[..., Any] | Toolset]
    instructions: str | Callable[[Context[Any]], Any]
    checks: Iterable[Check]
    limits: Limits
    context_tokens: int | None
    store: StoreSpec
    deps: Any
    on_event: OnEvent
    on_pending: OnPending | None
    origin: Mapping[str, str]
    sandbox: str | None


class Parts(Generic[OutputT]):
    """An agent's parts. `Agent` adds the verbs."""

    name: str
    model: Model
    tools: Sequence[Tool[..., Any] | Toolset]
    instructions: str | Callable[[Context[Any]], Any]
    output: Any
    checks: Sequence[Check]
    limits: Limits
    context_tokens: int | None
    deps: Any
    on_event: OnEvent
    on_pending: OnPending | None
    origin: Mapping[str, str] = {}  # Recorded with each run, so that a command finds its agent.
    sandbox: str | None = None  # Set for trials, whose runs, keys and budgets are kept apart.

    def __init__(
        self,
        name: str,
        *,
        model: Model | str | None = None,
        tools: Iterable[Tool[..., Any] | Toolset] = (),
        instructions: str | Callable[[Context[Any]], Any] = "",
        output: TypeForm[OutputT] = str,  # type: ignore[assignment]
        checks: Iterable[Check] = (),
        limits: Limits = Limits(),  # noqa: B008
        context_tokens: int | None = None,
        store: StoreSpec = None,
        deps: Any = None,
        on_event: OnEvent = None,
        on_pending: OnPending | None = None,
    ) -> None:
        self._set(
            name=name,
            model=model,
            tools=tools,
            instructions=instructions,
            output=output,
            checks=checks,
            limits=limits,
            context_tokens=context_tokens,
            store=store,
            deps=deps,
            on_event=on_event,
            on_pending=on_pending,
        )

    def _with(self, /, **changes: Any) -> Self:
        other = copy.copy(self)
        other._set(**changes)
        return other

    def _set(self, /, **parts: Any) -> None:
        for name, value in parts.items():
            match name:
                case "name":
                    require_id("An agent's name", value)
                case "model" if value is not None:
                    value = from_string(value) if isinstance(value, str) else value
                    if not callable(getattr(value, "reply", None)):
                        raise UsageError(
                            'model is a string such as "ollama:qwen3", Planner(function), '
                            "or an object with a reply(request) method."
                        )
                case "tools":
                    value = tuple(value if isinstance(value, Iterable) else [value])
                    self.toolbox = Toolbox(value)
                case "instructions" if not (isinstance(value, str) or callable(value)):
                    raise UsageError("instructions is text, or a function of the Context.")
                case "output":
                    self.answer_schema = None if value is str else TypedSchema(value, "output")
                case "checks":
                    value = tuple(value if isinstance(value, Iterable) else [value])
                    if not all(map(callable, value)):
                        raise UsageError("checks is a list of functions of (run, output).")
                    self.labels = any(getattr(check, "cites", False) for check in value)
                case "limits":
                    check_limits(value)
                case "context_tokens" if value is not None:
                    if type(value) is not int or value < SMALLEST_CONTEXT_TOKENS:
                        smallest = SMALLEST_CONTEXT_TOKENS
                        raise UsageError(f"context_tokens is a whole number, {smallest} or more.")
                case "store":
                    # Each ":memory:" is a new store, which copies of this agent must share.
                    self._store = None if value in (None, "") else open_store(value)
                    continue
                case "on_event":
                    self.observers = as_observers(value)
                case "on_pending" if not (value is None or callable(value)):
                    raise UsageError("on_pending is a function of (run, pending).")
                case "origin":
                    check_types(origin=(value, Mapping))
                case "sandbox":
                    optional_ids(sandbox=value)
                case _ if name not in Parts.__annotations__:
                    raise UsageError(f"An agent has no {name!r}. Use a parameter of Agent(...).")
            setattr(self, name, value)
        if parts.keys() & {"output", "checks"}:
            self._appendix = [c.instructions for c in self.checks if hasattr(c, "instructions")]
            if self.answer_schema:
                schema = json.dumps(self.answer_schema.json_schema, separators=(",", ":"))
                self._appendix.append(f"Give your final answer as JSON alone, to fit: {schema}")

    @property
    def store(self) -> Store:
        # The default is looked up late, since a module-level agent is built before .env is read.
        self._store = self._store or open_store()
        return self._store

    def full_instructions(self, text: str, toolsets: str = "") -> str:
        return clean("\n\n".join(filter(None, (text, toolsets, *self._appendix))))

    def full_origin(self) -> dict[str, str]:
        origin = dict(self.origin)
        for observer in self.observers:
            origin |= guarded(observer.origin) or {}
        return origin

    async def toolbox_for(self, journal: Journal) -> Toolbox:
        return await self.toolbox.narrowed(journal.state.started.tools, journal.state.tools)

    async def gate_for(self, journal: Journal) -> Gate:
        """A gate for looking at a run's calls from outside its driver."""
        return Gate(journal, await self.toolbox_for(journal), self.deps)

    def child_for(self, call: CallState) -> "Parts[Any] | None":
        """The call's agent, on this one's store and heard by this one's listeners."""
        tool = self.toolbox.tools.get(call.tool)
        if not (tool and tool.child):
            return None
        child: Parts[Any] = tool.child
        own = [observer for observer in child.observers if observer not in self.observers]
        return child._with(
            store=self.store,
            deps=self.deps if child.deps is None else child.deps,
            on_event=[*self.observers, *own],
            on_pending=None if child.on_pending == self.on_pending else child.on_pending,
        )

    def notifying_children(self) -> set[str]:
        """The names of the agents below this one that have an `on_pending` of their own."""
        children = [tool.child for tool in self.toolbox.tools.values() if tool.child]
        names = {each.name for each in children if each.on_pending not in (None, self.on_pending)}
        return names.union(*(each.notifying_children() for each in children))

    def check_priced(self, cost_usd: float | None) -> None:
        """A cost limit that nothing counts towards would be no limit."""
        if cost_usd is None:
            return
        if self.model is not None and not is_priced(self.model):
            raise UsageError(
                f"Limits.cost_usd is set, but no price is known for {name_of(self.model)}. "
                "Give the model a price, or limit tokens instead."
            )
        for tool in self.toolbox.tools.values():
            if tool.child:
                tool.child.check_priced(cost_usd)

    def check_has_model(self) -> None:
        if self.model is None:
            raise UsageError(f"The agent {self.name} has no model. Give it one, or use call().")


def check_limits(limits: object) -> None:
    if not isinstance(limits, Limits):
        raise UsageError("limits must be a Limits, as in Limits(steps=10).")
