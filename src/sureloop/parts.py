"""What an agent is made of, checked once when it is built."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from sureloop.errors import UsageError
from sureloop.limits import Limits
from sureloop.models import Model, from_string, is_priced, name_of
from sureloop.observers import OnEvent, as_observers, guarded
from sureloop.run import Run
from sureloop.state import State
from sureloop.stores import Store, StoreSpec, open_store
from sureloop.text import clean, require_id
from sureloop.tools import Context, Tool, Toolset
from sureloop.tools.schema import TypedSchema
from sureloop.tools.toolbox import Toolbox

OutputT = TypeVar("OutputT", default=str)

Check = Callable[[Run[Any], Any], Any]


class Parts(Generic[OutputT]):
    """An agent's parts. `Agent` adds the verbs."""

    name: str
    model: Model
    tools: Sequence[Tool[..., Any] | Toolset]
    instructions: str | Callable[[Context], Any]
    output: type[OutputT]
    checks: Sequence[Check]
    limits: Limits
    deps: Any
    on_event: OnEvent
    origin: Mapping[str, str] = {}  # Recorded with each run, so that a command finds its agent.

    def __init__(
        self,
        name: str,
        *,
        model: Model | str,
        tools: Iterable[Tool[..., Any] | Toolset] = (),
        instructions: str | Callable[[Context], Any] = "",
        output: type[OutputT] = str,  # type: ignore[assignment]
        checks: Iterable[Check] = (),
        limits: Limits = Limits(),  # noqa: B008
        store: StoreSpec = None,
        deps: Any = None,
        on_event: OnEvent = None,
    ) -> None:
        self._set(
            name=name,
            model=model,
            tools=tools,
            instructions=instructions,
            output=output,
            checks=checks,
            limits=limits,
            store=store,
            deps=deps,
            on_event=on_event,
        )

    def using(self, /, **changes: Any) -> Self:
        """A cheap copy with other parts, for one request or one test."""
        other = copy.copy(self)
        other._set(**changes)
        return other

    def _set(self, /, **parts: Any) -> None:
        for name, value in parts.items():
            match name:
                case "name":
                    require_id("An agent's name", value)
                case "model":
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
                    self.labels = any(getattr(check, "cites", False) for check in value)
                case "limits":
                    check_limits(value)
                case "store":
                    # Each ":memory:" is a new store, which copies of this agent must share.
                    self._store = open_store(value) if value else None
                    continue
                case "on_event":
                    self.observers = as_observers(value)
                case "instructions" | "deps" | "origin":
                    pass
                case _:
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

    def full_instructions(self, text: str) -> str:
        return clean("\n\n".join(filter(None, (text, *self._appendix))))

    def full_origin(self) -> dict[str, str]:
        origin = dict(self.origin)
        for observer in self.observers:
            origin |= guarded(observer.origin) or {}
        return origin

    def context(self, state: State, key: str = "", attempt: int = 1) -> Context:
        started = state.started
        return Context(
            run_id=started.run_id,
            key=key,
            attempt=attempt,
            user=started.user,
            metadata=copy.deepcopy(started.metadata) if started.metadata else {},
            deps=self.deps,
            calls=state.frozen_calls(),
        )

    def check_priced(self, cost_usd: float | None) -> None:
        """A cost limit that nothing counts towards would be no limit."""
        if cost_usd is None:
            return
        if not is_priced(self.model):
            raise UsageError(
                f"Limits.cost_usd is set, but no price is known for {name_of(self.model)}. "
                "Give the model a price, or limit tokens instead."
            )
        for tool in self.toolbox.tools.values():
            if tool.child:
                tool.child.check_priced(cost_usd)


def check_limits(limits: object) -> None:
    if not isinstance(limits, Limits):
        raise UsageError("limits must be a Limits, as in Limits(steps=10).")
