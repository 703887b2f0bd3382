"""Declaring a tool: what it takes, what it does to the world, and who may use it."""

import copy
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import (
    Any,
    Concatenate,
    Generic,
    Never,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    get_args,
    overload,
    runtime_checkable,
)

from sureloop.arguments import is_number
from sureloop.errors import UsageError
from sureloop.events import Effect
from sureloop.messages import ToolSpec
from sureloop.tools import foreign, signatures
from sureloop.tools.context import Context
from sureloop.tools.controls import Approval, Budget, Hook, check_rules, is_list_of
from sureloop.tools.results import ResultType
from sureloop.tools.schema import Args, Schema, TypedSchema

P = ParamSpec("P")
Q = ParamSpec("Q")
S = TypeVar("S")
R = TypeVar("R", covariant=True)
Approver = Callable[[Context[Any], Any, str], Any]
Expected = type[Exception] | tuple[type[Exception], ...]

EFFECTS: tuple[Effect, ...] = get_args(Effect)  # From the most lenient to the strictest.
HOW_TO_DECLARE = (
    '@tool(effect="read") if it changes nothing, "write" if it does, '
    'or "idempotent" if its service honours ctx.key'
)


@dataclass(eq=False)
class Tool(Generic[P, R]):
    """A function that a model may propose to call. `@tool` makes one from type hints."""

    name: str
    description: str
    parameters: Any  # A Pydantic model or a JSON Schema.
    execute: Callable[..., Any]  # Takes (args) or (args, ctx).
    _: KW_ONLY
    effect: Effect
    approval: bool | Hook | Approval | None = None
    approver: Approver | None = None
    permit: Hook | None = None
    once: Hook | None = None
    budgets: Sequence[Budget] = ()
    timeout: float = 30
    retries: int = 2
    fallback: Hook | None = None
    reconcile: Hook | None = None
    expected: Expected = ()
    repeatable: bool = False
    independent: bool = False
    untrusted: bool = False
    strict: bool = True
    function: Callable[P, R] | None = field(default=None, repr=False)  # What `@tool` was given.
    returns: Any = field(default=None, repr=False)  # By default, `execute`'s return annotation.
    bind: Callable[[Any], Any] | None = field(default=None, repr=False)  # For a method.
    child: Any = field(default=None, repr=False)  # The agent, if `Agent.as_tool` made this.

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
        read_only = self.effect == "read"
        self.spec = ToolSpec(self.name, self.description, self.schema.json_schema, read_only)
        self.is_async = inspect.iscoroutinefunction(self.function or self.execute)
        self.takes_context = len(signatures.parameters_of(self.execute, owner)) > 1
        if self.returns is None:
            self.returns = signatures.return_type(self.execute, {}, owner)
        if self.returns in (NoReturn, Never):  # As a tool that always raises `Deferred` may say.
            self.returns = Any
        self.result_type = ResultType(self.returns, owner)
        when = self.effect != "read" if self.approval is None else self.approval
        self.approval_rule = when if isinstance(when, Approval) else Approval(when)
        fields = self.schema.json_schema.get("properties")
        if fields is not None and (unknown := set(self.approval_rule.editable) - set(fields)):
            raise UsageError(f"{owner}: editable names {min(unknown)!r}, which is no parameter.")

    def _check_options(self) -> None:
        read = self.effect == "read"
        hooks = self.approver, self.permit, self.once, self.fallback, self.reconcile
        flags = self.repeatable, self.independent, self.untrusted, self.strict
        expected = self.expected if isinstance(self.expected, tuple) else (self.expected,)
        budgets = self.budgets if is_list_of(self.budgets, Budget) else None
        rules = {
            "a name is 1 to 64 letters, digits, _ or -": isinstance(self.name, str)
            and re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", self.name),
            "a description is text": isinstance(self.description, str),
            "execute is a function": callable(self.execute),
            f"say what it does: {HOW_TO_DECLARE}": self.effect in EFFECTS,
            "approval is a bool, a function or an Approval": (
                isinstance(self.approval, bool | Approval | None) or callable(self.approval)
            ),
            "approver, permit, once, fallback and reconcile are functions": all(
                hook is None or callable(hook) for hook in hooks
            ),
            "budgets is a list of Budget, with different names": budgets is not None
            and len({budget.name for budget in budgets}) == len(budgets),
            "timeout is a positive number of seconds": is_number(self.timeout) and self.timeout > 0,
            "retries is 0 or more": type(self.retries) is int and self.retries >= 0,
            "expected is a tuple of exception classes": all(
                isinstance(kind, type) and issubclass(kind, Exception) for kind in expected
            ),
            "repeatable, independent, untrusted and strict are True or False": all(
                isinstance(flag, bool) for flag in flags
            ),
            "only a read has a fallback, since a write may have happened": read
            or not self.fallback,
            "a read is never in doubt, so leave reconcile out": not (read and self.reconcile),
            "a read takes no effect, so leave once out": not (read and self.once),
        }
        check_rules(f"Tool {self.name!r}", rules)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function directly, past every gate, as a unit test or another tool does."""
        with _noting_inner_errors():
            value: Any = (self.function or self.execute)(*args, **kwargs)
        return _awaited(value) if inspect.iscoroutine(value) else value  # type: ignore[return-value]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "Tool[P, R]": ...
    @overload
    def __get__(
        self: "Tool[Concatenate[S, Q], R]", instance: S, owner: type | None = None
    ) -> "Tool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """Bind a tool that was declared on a method, as Python binds the method."""
        if instance is None or not self.bind:
            return self
        bound = copy.copy(self)
        bound.function, bound.execute = self.bind(instance)
        bound.bind = None
        return bound

    def as_args(self, values: Any) -> Any:
        return Args(values) if type(values) is dict else values


@contextmanager
def _noting_inner_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(Exception):
            vars(error)["_sureloop_inner"] = True
        raise


async def _awaited(value: Awaitable[Any]) -> Any:
    with _noting_inner_errors():
        return await value


def came_from_inner_tool(error: BaseException) -> bool:
    """Such an error says that the inner tool changed nothing, and nothing about its caller."""
    return "_sureloop_inner" in vars(error)


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only once their server has been asked. It goes in `tools=[...]`.

    It may also have an attribute `instructions`, which is added to the agent's.
    """

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        """Called whenever a run starts or goes on. `Unavailable` fails the run, resumably."""


def tool(
    _function: None = None,
    /,
    *,
    effect: Effect | None = None,
    approval: bool | Hook | Approval | None = None,
    approver: Approver | None = None,
    permit: Hook | None = None,
    once: Hook | None = None,
    budgets: Sequence[Budget] = (),
    timeout: float = 30,
    retries: int = 2,
    fallback: Hook | None = None,
    reconcile: Hook | None = None,
    expected: Expected = (),
    repeatable: bool = False,
    independent: bool = False,
    untrusted: bool = False,
    strict: bool = True,
    name: str | None = None,
) -> Callable[[Callable[P, R]], Tool[P, R]]:
    """Make a tool of a typed function, whose docstring describes it and its parameters.

    In place of the function it takes a tool of LangChain, Pydantic AI or the OpenAI Agents SDK.
    """
    if _function is not None or effect is None:
        raise UsageError(f"A tool must say what it does: write {HOW_TO_DECLARE}.")

    def declare(function: Callable[P, R]) -> Tool[P, R]:
        if isinstance(function, Tool):
            raise UsageError(f"{function.name} is a tool already. Declare it only once.")
        if theirs := foreign.read(function):
            function = theirs.function
        if not callable(function):
            raise UsageError(f"tool(...) takes a function, not {type(function).__name__}.")
        own_name = getattr(signatures.underlying(function), "__name__", "")
        tool_name = name if name is not None else theirs.name if theirs else own_name
        if theirs and theirs.parameters is not None:
            read = signatures.Signature(theirs.description, theirs.parameters, [], Any)
        else:
            scope = dict(sys._getframe(1).f_locals)
            read = signatures.read(function, scope, f"Tool {tool_name}")

        def executor(call: Callable[..., R]) -> Callable[..., R]:
            if read.contexts:
                return lambda args, ctx: call(**args, **dict.fromkeys(read.contexts, ctx))
            return lambda args: call(**args)

        def bind(instance: object) -> tuple[Callable[..., R], Callable[..., R]]:
            method = function.__get__(instance)
            return method, executor(method)

        return Tool(
            tool_name,
            theirs.description if theirs else read.description,
            read.parameters,
            executor(function),
            effect=effect,
            approval=True if approval is None and theirs and theirs.needs_approval else approval,
            approver=approver,
            permit=permit,
            once=once,
            budgets=budgets,
            timeout=timeout,
            retries=retries,
            fallback=fallback,
            reconcile=reconcile,
            expected=expected,
            repeatable=repeatable,
            independent=independent,
            untrusted=untrusted,
            strict=strict,
            function=function,
            returns=read.returns,
            bind=bind if read.is_method else None,
        )

    return declare
