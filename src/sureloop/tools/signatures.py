"""Reading a tool out of a function's signature and docstring."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Optional, Union, get_args, get_origin, get_type_hints

from pydantic import Field
from pydantic.fields import FieldInfo
from typing_extensions import Doc, TypedDict

from sureloop.errors import UsageError
from sureloop.tools.context import Context

_TITLES = "Args|Arguments|Parameters|Params|Returns|Raises"
# These sections in Google, NumPy and Sphinx style. All other text is the model's to read.
_SECTIONS = re.compile(
    rf"""^(?:{_TITLES}):\ *\n (?:\n*\ .*\n)*
       | ^(?:{_TITLES})\n-+\n (?:(?!.*\n-+\n).+\n|\n(?=.*\n\ |\ ))*
       | ^:(?:param|type|returns?|rtype|raises?)\b.*\n (?:\ .*\n)*""",
    re.MULTILINE | re.VERBOSE,
)
_TABLE = re.compile(r"(\w+\.)*(DataFrame|Series|ndarray|NDArray)(\[.*\])?")


@dataclass(frozen=True, slots=True)
class Signature:
    """A tool's description and types, as read from its function."""

    description: str
    parameters: Any  # A type for Pydantic.
    contexts: list[str]  # The parameters that take the Context.
    returns: Any
    is_method: bool = False  # Its first parameter is `self` or `cls`, which the model never gives.


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function.__func__ if isinstance(function, staticmethod | classmethod) else function


def parameters_of(function: Callable[..., Any], owner: str) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Many built-in functions have no signature.
        why = "its function's parameters cannot be read. Call it from a function of your own."
        raise UsageError(f"{owner}: {why}") from None


def read(function: Callable[..., Any], names: dict[str, Any], owner: str) -> Signature:
    """`names` are those in scope where the tool is declared, for hints that are strings."""
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"{owner} is a generator. Return its result instead.")
    doc = inspect.getdoc(underlying(function)) or ""
    described = _described(doc)
    annotations, scope = _annotations(function, names)
    bound = getattr(function, "keywords", ())  # By a partial: perhaps a key, so never the model's.
    given = parameters_of(function, owner)
    is_method = (
        bool(given) and given[0].name in ("self", "cls") and given[0].name not in annotations
    )
    fields: dict[str, Any] = {}
    contexts = []
    for parameter in given[1:] if is_method else given:
        name = parameter.name
        if name in bound:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"{owner}: a model passes values by name, so {name} must take one.")
        if name not in annotations:
            raise UsageError(f"{owner}: give {name} a type, as in `{name}: str`.")
        where = f"{owner}, parameter {name}"
        hint, missing = _evaluate(annotations[name], scope, where, Context)
        if any(Context in (each, get_origin(each)) for each in _members(hint)):
            contexts.append(name)
        elif missing:
            raise _undefined(where, missing)
        else:
            fields[name] = _field(hint, parameter.default, described.get(name))
    description = re.sub(r"\n{3,}", "\n\n", _SECTIONS.sub("", doc + "\n")).strip()
    parameters = TypedDict("Arguments", fields)  # type: ignore[misc]
    return Signature(
        description, parameters, contexts, return_type(function, names, owner), is_method
    )


def _field(hint: Any, default: Any, description: str | None) -> Any:
    """A parameter's type, with its default and its description, as Pydantic reads them."""
    notes = [note for each in _members(hint) for note in getattr(each, "__metadata__", ())]
    for note in notes:
        if isinstance(note, FieldInfo):
            description = description or note.description
    for note in notes:
        if isinstance(note, str | Doc):
            description = description or (note if isinstance(note, str) else note.documentation)
    extras = [Field(description=description)] if description else []
    if default is not inspect.Parameter.empty:
        extras.append(default if isinstance(default, FieldInfo) else Field(default=default))
        # `region: str = None` offers null as its default, so null must be accepted.
        if extras[-1].default is None and not any(
            each in (NoneType, Any) for each in _members(hint)
        ):
            hint = Optional[hint]  # noqa: UP045
            extras = [note for note in notes if isinstance(note, FieldInfo) and note.alias] + extras
    return Annotated[(hint, *extras)] if extras else hint


def _members(hint: Any) -> list[Any]:
    """A type, and those that it annotates or unites."""
    origin, inner = get_origin(hint), get_args(hint)
    inner = inner[:1] if origin is Annotated else inner if origin in (Union, UnionType) else ()
    return [hint, *(member for each in inner for member in _members(each))]


def _described(doc: str) -> dict[str, str | None]:
    """What the docstring says of each parameter."""
    if "\n" not in doc and not doc.startswith((":", "@")):  # No room for that, so spare the import.
        return {}
    import docstring_parser

    return {each.arg_name: each.description for each in docstring_parser.parse(doc).params}


def return_type(function: Callable[..., Any], names: dict[str, Any], owner: str) -> Any:
    """What a function says that it returns, once awaited."""
    annotations, scope = _annotations(function, names)
    annotation, where = annotations.get("return", Any), f"{owner}, its return type"
    hint, missing = _evaluate(annotation, scope, where)
    if missing and _TABLE.fullmatch(str(annotation)):  # It declares no fields to check.
        return Any
    if missing:
        raise _undefined(where, missing)
    if getattr(get_origin(hint), "__name__", "") in ("Awaitable", "Coroutine"):
        return get_args(hint)[-1]
    return hint


def _annotations(
    function: Callable[..., Any], names: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A function's annotations as written, and the names that they may use."""
    function = underlying(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    scope = {**names, **getattr(inspect.unwrap(function), "__globals__", {})}
    if sys.version_info >= (3, 14):  # Annotations are evaluated late there, and may name anything.
        from annotationlib import Format, get_annotations

        return get_annotations(function, format=Format.FORWARDREF), scope
    return getattr(function, "__annotations__", {}), scope


class _Undefined(type):
    """Stands in for a name that is imported only under TYPE_CHECKING."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: Any) -> Any:
        return cls


def _evaluate(
    annotation: Any, scope: dict[str, Any], where: str, context: type | None = None
) -> tuple[Any, list[str]]:
    """The type that an annotation means, and the names in it that are not defined."""
    known = {"Context": context, "sureloop": SimpleNamespace(Context=context)} if context else {}
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    missing: dict[str, Any] = {}
    while True:
        try:
            return get_type_hints(holder, scope, missing, include_extras=True)["hint"], [*missing]
        except NameError as error:
            if (name := error.name or "") in missing:
                raise _undefined(where, [name]) from None
            missing[name] = known.get(name) or _Undefined(name, (), {})
        except (AttributeError, SyntaxError, TypeError) as error:
            if missing:
                raise _undefined(where, [*missing]) from None
            raise UsageError(f"{where}: {annotation!r} is not a type ({error}).") from None


def _undefined(where: str, names: list[str]) -> UsageError:
    return UsageError(
        f"{where}: define {names[0]} at the top level of its module, and not under TYPE_CHECKING."
    )
