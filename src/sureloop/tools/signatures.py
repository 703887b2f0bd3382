"""Reading a tool out of a function's signature and docstring."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import Field
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from sureloop.errors import UsageError

_TITLES = "Args|Arguments|Parameters|Params|Returns|Raises"
# These sections in Google, NumPy and Sphinx style. All other text is the model's to read.
_SECTIONS = re.compile(
    rf"""^(?:{_TITLES}):\ *\n (?:\n*\ .*\n)*
       | ^(?:{_TITLES})\n-+\n (?:(?!.*\n-+\n).+\n|\n(?=.*\n\ |\ ))*
       | ^:(?:param|type|returns?|rtype|raises?)\b.*\n (?:\ .*\n)*""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Signature:
    """What a function says of itself."""

    description: str
    parameters: Any  # A type for Pydantic.
    contexts: list[str]  # The parameters that take the Context.
    returns: Any


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def read(
    function: Callable[..., Any], context: type, names: dict[str, Any], owner: str
) -> Signature:
    """`names` are those in scope where the tool is declared, for hints that are strings."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"{owner} is a generator. Return its result instead.")
    doc = inspect.getdoc(underlying(function)) or ""
    described = _described(doc)
    hints = hints_of(function, names, owner)
    bound = getattr(function, "keywords", ())  # By a partial: perhaps a key, so never the model's.
    fields: dict[str, Any] = {}
    contexts = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in bound:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(f"{owner}: a model passes values by name, so {name} must take one.")
        if name == "self" and name not in hints:
            raise UsageError(f"{owner} is a method. Declare it bound: tool(...)(instance.method).")
        if name not in hints:
            raise UsageError(f"{owner}: give {name} a type, as in `{name}: str`.")
        hint, default = hints[name], parameter.default
        if context in (hint, *get_args(hint)):
            contexts.append(name)
            continue
        notes = [Field(description=described[name])] if described.get(name) else []
        if default is not parameter.empty:
            notes.append(default if isinstance(default, FieldInfo) else Field(default=default))
        fields[name] = Annotated[(hint, *notes)] if notes else hint
    description = re.sub(r"\n{3,}", "\n\n", _SECTIONS.sub("", doc + "\n")).strip()
    parameters = TypedDict("Arguments", fields)  # type: ignore[misc]
    return Signature(description, parameters, contexts, hints.get("return", Any))


def _described(doc: str) -> dict[str, str | None]:
    """What the docstring says of each parameter."""
    if "\n" not in doc and not doc.startswith((":", "@")):  # No room for that, so spare the import.
        return {}
    import docstring_parser

    return {each.arg_name: each.description for each in docstring_parser.parse(doc).params}


def hints_of(function: Callable[..., Any], names: dict[str, Any], owner: str) -> dict[str, Any]:
    function = underlying(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    scope = {**names, **getattr(inspect.unwrap(function), "__globals__", {})}
    try:
        hints = get_type_hints(function, localns=scope, include_extras=True)
    except NameError as error:
        raise UsageError(f"{owner}: define {error.name} at the top level of its module.") from None
    if getattr(get_origin(hints.get("return")), "__name__", "") in ("Awaitable", "Coroutine"):
        hints["return"] = get_args(hints["return"])[-1]
    return hints
