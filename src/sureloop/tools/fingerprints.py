"""Fingerprints of a write, by which it is recognised when it is proposed again.

Sameness goes by the values that the tool would get. They are written as canonical JSON, in which
equal values are spelled alike, and hashed in up to four forms:

- with every value, so that spelling out a default changes nothing;
- with null for the defaults that differ between two validations, such as a new UUID;
- with null also for what any other default factory made, such as today's date;
- without the defaults.

Stored runs hold these hashes, so the canonical JSON of a value must not change between releases.
"""

import datetime as dt
import decimal
import hashlib
import json
import math
from collections import OrderedDict, deque
from contextlib import suppress
from enum import Enum
from typing import Any, Literal

from pydantic import RootModel

from sureloop.text import dumps
from sureloop.tools.fields import ABSENT, Field, fields_of, has_fields, items_given, private_state
from sureloop.tools.parsing import Invalid
from sureloop.tools.records import key_text, scalar_of
from sureloop.tools.schema import Schema

_MAX_OBJECT_PARTS = 1000  # An object that reaches more than this is not compared.
_EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_CANONICAL = json.JSONEncoder(sort_keys=True)
_Defaults = Literal["repeatable", "constant", "none"]  # Which defaults a form keeps.


def fingerprints(tool_name: str, schema: Schema, given: Any, values: Any) -> tuple[list[str], bool]:
    """A write's fingerprints, and whether its values can be compared for certain.

    Two writes that share a fingerprint are the same if both are certain, and otherwise may be.
    Two that share none are different.
    """
    again, certain = values, True
    if schema.has_validators or schema.has_factories:
        try:
            again = schema.values(given)
        except Invalid:
            certain = False
    forms = []
    for utc in (False, True):  # Times are hashed as written too, which is what older runs hold.
        reader = _Reader(schema, given, utc)
        first = reader.read_arguments(values)
        second = first if again is values else reader.read_arguments(again)
        forms += [[tool_name, first], [tool_name, reader.form(first, second, given, "none")]]
        if second is not first:
            forms.append([tool_name, reader.form(first, second, given, "repeatable")])
            forms.append([tool_name, reader.form(first, second, given, "constant")])
        if not reader.saw_offset:
            break
    if reader.saw_object:  # The first write may have changed the object that both calls name.
        forms.append([tool_name, "given", reader.read(given)])
    texts = {_CANONICAL.encode(form).encode() for form in forms}
    hashes = sorted(hashlib.blake2b(text, digest_size=12).hexdigest() for text in texts)
    return hashes, certain and reader.certain


class _Object(dict[str, Any]):
    """The canonical JSON of an object, with the declared fields that its keys stand for."""

    fields: dict[str, Field]


class _Set(list[Any]):
    """The sorted members of a set, which do not line up with the list that was given."""


class _TooLarge(Exception):
    pass


class _Reader:
    """Writes values as canonical JSON, and notes whatever makes a comparison uncertain."""

    def __init__(self, schema: Schema, given: Any, utc: bool) -> None:
        self.schema, self.given, self.utc = schema, given, utc
        self.certain, self.saw_offset, self.saw_object = True, False, False
        self.parts_left: int | None = None  # Counts down inside an object that a validator built.
        self.given_text = ""

    def read_arguments(self, values: Any) -> Any:
        if self.schema.fields and isinstance(values, dict):
            return self._fields(values, self.schema.fields, self.given)
        return self.read(values, self.given)

    def read(self, value: Any, given: Any = ABSENT) -> Any:
        kind = type(value)
        if self.parts_left is not None:
            self.parts_left -= 1
            if self.parts_left < 0:
                raise _TooLarge
        if kind in (str, int, bool) or value is None:
            return self._leaf(value)
        if isinstance(value, float):
            finite = math.isfinite(value)
            return self._leaf(int(value) if value.is_integer() else value if finite else str(value))
        if self.parts_left is None and self._is_built(value, given):
            return self._built(value)
        plain = self._unlabelled(value, given)
        if kind in self.schema.lookalikes or (self.parts_left is not None and kind is not list):
            return _labelled(plain, kind)
        return plain

    def _unlabelled(self, value: Any, given: Any) -> Any:
        if isinstance(value, OrderedDict):  # Unlike a dict's, its order is part of its value.
            return [[self.read(key), self.read(item)] for key, item in value.items()]
        if isinstance(value, dict):
            source = given if isinstance(given, dict) else {}
            named = ((self._key(key), item) for key, item in value.items())
            return {key: self.read(item, source.get(key, ABSENT)) for key, item in named}
        if isinstance(value, list | tuple | deque):
            return list(map(self.read, value, items_given(value, given)))
        if isinstance(value, set | frozenset):
            return _Set(sorted(map(self.read, value), key=dumps))
        if isinstance(value, RootModel):
            return self.read(value.root, given)
        if has_fields(value):
            return self._instance(value, given)
        if isinstance(value, Enum):
            return self.read(value.value)
        if hasattr(value, "get_secret_value"):
            return self.read(value.get_secret_value(), given)
        if isinstance(value, decimal.Decimal):
            return self._leaf(self._decimal(value))
        if isinstance(value, dt.datetime | dt.time) and value.utcoffset():
            self.saw_offset = True
            value = _in_utc(value) if self.utc else value
        if (scalar := scalar_of(value)) is not ABSENT:
            return self._leaf(scalar)
        return self._built(value) if self.parts_left is None else self._state(value)

    def _key(self, key: Any) -> str:
        if self.parts_left is not None:  # Here 1 and "1" can both be keys.
            return repr(key if type(key) is str else [self.read(key)])
        return key if type(key) is str else key_text(self.read(key))

    def _decimal(self, value: decimal.Decimal) -> Any:
        if self.schema.mixes_decimals:  # It must equal the same int or float, and no string.
            if abs(value.adjusted()) < 300 and value == value.to_integral_value():
                return int(value)
            if decimal.Decimal(repr(float(value))) == value:
                return float(value)
            return {"(decimal)": str(value.normalize(_EXACT))}
        return str(value.normalize(_EXACT)) if value else "0"

    def _instance(self, value: Any, given: Any) -> _Object:
        fields = fields_of(type(value))
        plain = self._fields({name: getattr(value, name, None) for name in fields}, fields, given)
        for name in getattr(value, "__pydantic_fields_set__", set()) & fields.keys():
            # It was given, or a validator assigned it. Either way its factory did not make it.
            plain.fields[fields[name].key] = fields[name]._replace(factory=None)
        declared = getattr(value, "__private_attributes__", {})
        for name, item in private_state(value).items():
            factory = declared[name].default_factory if name in declared else None
            key = f"(private) {name}"
            plain.fields[key] = Field((key,), ABSENT, factory)
            inside = factory or self.parts_left is not None
            plain[key] = self.read(item) if inside else self._built(item)
        return plain

    def _fields(self, values: dict[str, Any], fields: dict[str, Field], given: Any) -> _Object:
        plain = _Object()
        plain.fields = {}
        for name, item in values.items():
            field = fields.get(name) or Field((name,), ABSENT, None)
            plain.fields[field.key] = field
            if item is None and field.factory:  # Plain null stands for what the factory makes.
                plain[field.key] = {"(null)": True}
            else:
                plain[field.key] = self.read(item, field.given_in(given))
        return plain

    def _is_built(self, value: Any, given: Any) -> bool:
        """Whether a validator made this object, as opposed to Pydantic from a JSON object."""
        if not self.schema.has_validators:
            return False
        if has_fields(value) or isinstance(value, Enum):
            return type(value) not in self.schema.classes or (
                isinstance(given, str | int) and not isinstance(value, Enum | RootModel)
            )
        if isinstance(value, str | int | list | tuple | dict) and getattr(value, "__dict__", None):
            return True
        return isinstance(value, dict) and isinstance(given, str | int)

    def _built(self, value: Any) -> Any:
        """An object that a validator built, by its class and its state."""
        self.saw_object, self.parts_left = True, _MAX_OBJECT_PARTS
        self.given_text = self.given_text or dumps(self.given).decode().casefold()
        try:
            extra = None if has_fields(value) or isinstance(value, Enum) else _attributes(value)
            return [self.read(value), self.read(extra)]
        except (_TooLarge, RecursionError):
            self.certain = False
            return _labelled(None, type(value))
        finally:
            self.parts_left = None

    def _state(self, value: Any) -> Any:
        """What `pickle` would save of an object, which is all that tells it from another."""
        try:
            _, arguments, *rest = value.__reduce_ex__(4)
        except Exception:  # A lock, a connection, a function: there is nothing to compare.
            self.certain = False
            return None
        arguments = [each for each in arguments if each is not type(value)]
        state, *items = rest or [None]
        if not (arguments or state or any(items)):  # Only its identity tells it from another.
            self.certain = False
        return self.read([arguments, state, *(list(each or ()) for each in items[:2])])

    def _leaf(self, value: Any) -> Any:
        # State that does not come from the arguments was looked up. When it differs between two
        # calls, that may be another object, or the same one after the first write.
        if self.parts_left is not None and value is not None:
            self.certain &= str(value).casefold() in self.given_text
        return value

    def form(self, first: Any, second: Any, given: Any, keep: _Defaults) -> Any:
        """What two readings of the same arguments agree on, with only some of the defaults."""
        if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
            sources = items_given(first, ABSENT if isinstance(first, _Set) else given)
            return [self.form(*each, keep) for each in zip(first, second, sources, strict=True)]
        if not (isinstance(first, dict) and isinstance(second, dict)) or (
            first.keys() != second.keys()
        ):
            self.certain &= first == second
            return first if first == second else None
        form = {}
        declared = second.fields if isinstance(second, _Object) else {}
        fields = {key: declared.get(key) or Field((key,), ABSENT, None) for key in first}
        # A given key that matches no field may have supplied any of them.
        names = {name for field in fields.values() for name in field.names}
        lined_up = isinstance(given, dict) and given.keys() <= names
        for key, item in first.items():
            field, source = fields[key], fields[key].given_in(given)
            can_default = field.factory or (lined_up and not key.startswith("("))
            if not (
                source is ABSENT and can_default and self._is_default(field, item, second[key])
            ):
                form[key] = self.form(item, second[key], source, keep)
            elif keep == "constant" and field.factory and not isinstance(item, list | dict):
                form[key] = None
            elif keep != "none":
                form[key] = _common(item, second[key])
        return form

    def _is_default(self, field: Field, first: Any, second: Any) -> bool:
        """Whether a field that was not given holds its default, and no validator filled it in."""
        if not self.schema.has_validators:
            return True
        if not field.factory:
            return field.default is not ABSENT and first == self.read(field.default)
        if first != second:
            return True
        try:
            if first == self.read(field.factory()):
                return True
        except TypeError:  # The factory takes the other fields, which are compared anyway.
            return True
        if isinstance(first, list | dict):
            return False
        self.certain = False  # Either a validator set it, or the factory's clock has just moved.
        return True


def _attributes(value: Any) -> Any:
    """The attributes that a subclass of a built-in type adds to its content."""
    is_builtin = isinstance(value, str | int | list | tuple | dict)
    return getattr(value, "__dict__", None) if is_builtin else None


def _labelled(plain: Any, kind: type) -> Any:
    if isinstance(plain, _Object):
        plain["(class)"] = kind.__qualname__
        return plain
    return {"(class)": kind.__qualname__, "(value)": plain}


def _in_utc(value: dt.datetime | dt.time) -> dt.datetime | dt.time:
    if isinstance(value, dt.time):
        return dt.datetime.combine(dt.date(2000, 1, 2), value).astimezone(dt.UTC).timetz()
    with suppress(OverflowError):
        return value.astimezone(dt.UTC)
    return value


def _common(first: Any, second: Any) -> Any:
    """What two readings of a default agree on, with null for the rest."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: _common(item, second.get(key)) for key, item in first.items()}
    if isinstance(first, list) and isinstance(second, list):
        return list(map(_common, first, second))
    return first if first == second else None
