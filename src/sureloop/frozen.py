"""Frozen dataclasses for the values that every step makes.

`dataclass(frozen=True)` compiles six methods for each class, and sets each field through a call.
These share all their methods but one, and are quicker to define and to make.
"""

from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")

# Only for a value that nobody else has seen yet, so that it is frozen for all who will.
fill_in = object.__setattr__


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T], *, kw_only: bool = False) -> type[T]:
    """Make a final dataclass with slots. Its fields may have defaults, but not `field()`."""
    cls = dataclass(slots=True, kw_only=kw_only, init=False, repr=False, eq=False)(cls)
    values = attrgetter(*(each.name for each in fields(cls)))  # type: ignore[arg-type]
    own = {"__init__": _initializer(cls, kw_only), "_values": property(values)}
    for name, method in (_SHARED | own).items():
        setattr(cls, name, method)
    return cls


def _initializer(cls: Any, kw_only: bool) -> Any:
    """An `__init__` that sets the fields while the value passes for one of a writable subclass."""
    writable = {"__slots__": (), "__setattr__": fill_in, "__delattr__": object.__delattr__}
    names = [each.name for each in fields(cls)]
    defaults = {each.name: each.default for each in fields(cls) if each.default is not MISSING}
    parameters = [f"{name}=defaults[{name!r}]" if name in defaults else name for name in names]
    lines = [
        f"def __init__(self, {'*, ' * kw_only}{', '.join(parameters)}):",
        "fill_in(self, '__class__', writable)",
        *(f"self.{name} = {name}" for name in names),
        "self.__class__ = cls",
    ]
    scope = {"cls": cls, "defaults": defaults, "fill_in": fill_in}
    scope["writable"] = type(cls.__name__, (cls,), writable)
    exec("\n    ".join(lines), scope)
    scope["__init__"].__qualname__ = cls.__name__  # For the message of a wrong argument.
    return scope["__init__"]


def values_of(value: Any) -> dict[str, Any]:
    return {each.name: getattr(value, each.name) for each in fields(value)}


def _refuse(self: object, name: str, _: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change {name!r}: a {type(self).__name__} is frozen")


def _equal(self: Any, other: Any) -> Any:
    return self._values == other._values if type(other) is type(self) else NotImplemented


def _describe(self: object) -> str:
    shown = ", ".join(f"{name}={value!r}" for name, value in values_of(self).items())
    return f"{type(self).__name__}({shown})"


def _final(cls: type) -> None:
    if not cls.__module__.startswith("sureloop."):
        raise TypeError(f"{cls.__name__} subclasses a final class. Hold one in a field instead.")


_SHARED = {
    "__init_subclass__": classmethod(_final),
    "__setattr__": _refuse,
    "__delattr__": _refuse,
    "__eq__": _equal,
    "__hash__": lambda self: hash(self._values),
    "__repr__": _describe,
    "__getstate__": values_of,  # These two let it be copied and pickled.
    "__setstate__": lambda self, values: self.__init__(**values),
}
