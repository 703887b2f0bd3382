"""Declaring a tool: what it takes, what it does to the world, and who may use it."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    get_args,
    runtime_checkable,
)

from typing_extensions import TypeVar as TypeVarWithDefault

from sureloop.errors import Handoff, UsageError
from sureloop.events import Effect
from sureloop.messages import ToolSpec
from sureloop.run import Call
from sureloop.tools import signatures
from sureloop.tools.results import ResultType
from sureloop.tools.schema import Args, Schema, TypedSchema

if TYPE_CHECKING:
    from sureloop.agent import Agent

P = ParamSpec("P")
Deps = TypeVarWithDefault("Deps", default=Any)
R = TypeVar("R", covariant=True)

EFFECTS: tuple[Effect, ...] = get_args(Effect)  # From the most lenient to the strictest.
HOW_TO_DECLARE = (
    '@tool(effect="read") if it changes nothing, "write" if it does, '
    'or "idempotent" if its service honours ctx.key'
)


@dataclass(frozen=True, kw_only=True)
class Context(Generic[Deps]):
    """What the application knows of a call. The model neither sees it nor can set it."""

    run_id: str = ""
    key: str = ""  # Unique to the call, and the same on every attempt.
    attempt: int = 1
    user: str | None = None
    metadata: Any = field(default_factory=dict)
    deps: Any = None
    calls: Sequence[Call] = ()


@dataclass(eq=False)
class Tool(Generic[P, R]):
    """A function that a model may propose to call. `@tool` makes one from type hints."""

    name: str
    description: str
    parameters: Any  # A Pydantic model or a JSON Schema.
    execute: Callable[..., Any]  # Takes (args) or (args, ctx).
    _: KW_ONLY
    effect: Effect
    approval: bool | Callable[[Context, Any], Any] | None = None
    approver: Callable[[Context, Any, str], Any] | None = None
    permit: Callable[[Context, Any], Any] | None = None
    timeout: float = 30
    retries: int = 2
    fallback: Callable[[Context, Any], Any] | None = None
    reconcile: Callable[[Context, Any], Any] | None = None
    repeatable: bool = False
    strict: bool = True
    function: Callable[P, R] | None = field(default=None, repr=False)  # Set by `@tool`,
    returns: Any = field(default=None, repr=False)  # as is this. Else `execute`'s annotation.
    child: "Agent[Any] | None" = field(default=None, repr=False)  # Set by `Agent.as_tool`.

    def __post_init__(self) -> None:
        self._check_options()
        owner = f"Tool {self.name}"
        self.schema: Schema
        if isinstance(self.parameters, dict):
            from sureloop.tools.raw_schema import RawSchema

            self.schema = RawSchema(self.parameters, owner)
        else:
            self.schema = TypedSchema(self.parameters, owner, strict=self.strict)
        if self.schema.json_schema.get("type") != "object":
            raise UsageError(f"{owner}: parameters must be a Pydantic model or an object's schema.")
        self.spec = ToolSpec(self.name, self.description, self.schema.json_schema)
        self.is_async = inspect.iscoroutinefunction(self.function or self.execute)
        self.takes_context = len(inspect.signature(self.execute).parameters) > 1
        if self.returns is None:
            self.returns = signatures.hints_of(self.execute, {}, owner).get("return", Any)
        self.result_type = ResultType(self.returns, owner)

    def _check_options(self) -> None:
        read = self.effect == "read"
        hooks = (self.approver, self.permit, self.fallback, self.reconcile)
        rules = {
            "a name is 1 to 64 letters, digits, _ or -": re.fullmatch(
                r"[a-zA-Z0-9_-]{1,64}", self.name
            ),
            f"say what it does: {HOW_TO_DECLARE}": self.effect in EFFECTS,
            "approval is a bool or a function": (
                isinstance(self.approval, bool | None) or callable(self.approval)
            ),
            "approver, permit, fallback and reconcile are functions": all(
                hook is None or callable(hook) for hook in hooks
            ),
            "timeout is a positive number of seconds": (
                isinstance(self.timeout, int | float) and self.timeout > 0
            ),
            "retries is 0 or more": isinstance(self.retries, int) and self.retries >= 0,
            "only a read has a fallback, since a write may have happened": read
            or not self.fallback,
            "a read is never in doubt, so leave reconcile out": not (read and self.reconcile),
        }
        for rule, kept in rules.items():
            if not kept:
                raise UsageError(f"Tool {self.name!r}: {rule}.")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function directly, past every gate, as a unit test does."""
        return (self.function or self.execute)(*args, **kwargs)

    def as_args(self, values: Any) -> Any:
        return Args(values) if type(values) is dict else values


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only once their server has been asked. It goes in `tools=[...]`."""

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        """Called whenever a driver takes a run. `Unavailable` fails the run, resumably."""


def tool(
    _function: None = None,
    /,
    *,
    effect: Effect | None = None,
    approval: bool | Callable[[Context, Any], Any] | None = None,
    approver: Callable[[Context, Any, str], Any] | None = None,
    permit: Callable[[Context, Any], Any] | None = None,
    timeout: float = 30,
    retries: int = 2,
    fallback: Callable[[Context, Any], Any] | None = None,
    reconcile: Callable[[Context, Any], Any] | None = None,
    repeatable: bool = False,
    strict: bool = True,
    name: str | None = None,
) -> Callable[[Callable[P, R]], Tool[P, R]]:
    """Make a tool of a typed function, whose docstring describes it and its parameters."""
    if _function is not None or effect is None:
        raise UsageError(f"A tool must say what it does: write {HOW_TO_DECLARE}.")

    def declare(function: Callable[P, R]) -> Tool[P, R]:
        tool_name = name or getattr(signatures.underlying(function), "__name__", "")
        scope = dict(sys._getframe(1).f_locals)
        read = signatures.read(function, Context, scope, f"Tool {tool_name}")
        if read.is_method:
            raise UsageError(
                f"Tool {tool_name} is a method. Declare it bound: tool(...)(obj.method)."
            )
        call: Callable[..., R] = function

        def with_context(args: Args, ctx: Context) -> R:
            return call(**args, **dict.fromkeys(read.contexts, ctx))

        return Tool(
            tool_name,
            read.description,
            read.parameters,
            with_context if read.contexts else lambda args: call(**args),
            effect=effect,
            approval=approval,
            approver=approver,
            permit=permit,
            timeout=timeout,
            retries=retries,
            fallback=fallback,
            reconcile=reconcile,
            repeatable=repeatable,
            strict=strict,
            function=function,
            returns=read.returns,
        )

    return declare


@tool(effect="read")
async def ask_person(question: str) -> str:
    """Ask a person, and wait for the answer. Use this only when you cannot go on without it."""
    raise Handoff(question)
