"""Preparing what tools really return for JSON: tables, arrays, files and very long lists."""

import copy
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MappingView
from numbers import Integral
from typing import Any

from sureloop.files import File
from sureloop.limits import MAX_TEXT_CHARS
from sureloop.tools.fields import fields_of, has_fields

_ALWAYS_KEPT = 100  # Items of any collection, so that a record never loses a required field.
_CONVERTERS = ("to_dicts", "to_pylist", "tolist", "to_list", "to_dict", "_asdict")


class TooManyItems(Exception):
    """An iterator gave more items than a result can hold, and may never end."""


class Excerpt:
    """Takes about a given number of characters from either end of a result.

    The cost depends on that number, and not on the size of the result, which is never changed.
    """

    def __init__(self, value: Any) -> None:
        self._value = value
        self.files: dict[str, File] = {}  # Those that passed the return type.
        self.longest = 0  # The length of the longest collection that was cut.
        self.is_partial = self.has_instances = self.declines_aliases = False
        self._placeholders: dict[str, File] = {}
        self._iterated: dict[int, list[Any]] = {}
        self._prefix = ""

    @property
    def has_files(self) -> bool:
        return bool(self._placeholders)

    def take(self, size: int, *, from_end: bool = False) -> Any:
        self._left, self._from_end, self.is_partial = size, from_end, False
        return self._part(self._value)

    def _part(self, value: Any) -> Any:
        kind = type(value)
        self._left -= len(value) + 3 if kind is str else 2
        if kind in (str, int, float, bool) or value is None:
            return value
        if isinstance(value, dict):
            return dict(self._items(value.items(), len(value), self._pair))
        if kind in (list, tuple, deque, set, frozenset):
            return kind(self._items(value, len(value), self._part))
        if isinstance(value, File):
            return self._placeholder(value)
        if has_fields(value):
            return self._instance(value)
        if isinstance(value, bytes | bytearray):
            return _readable(value)
        if isinstance(value, Iterator):
            return self._part(self._listed(value))
        if isinstance(value, range | MappingView):
            return self._items(value, len(value), self._part)
        if kind.__name__ in ("NaTType", "NAType"):  # The missing values of pandas.
            return None
        if isinstance(value, Integral) and abs(int(value)) >= 2**53:
            return int(value)  # Pydantic would read a NumPy integer as a float, and round it.
        return self._rows(value) if is_convertible(kind) else value

    def _pair(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        key, item = pair
        self._left -= len(key) + 3 if type(key) is str else 4
        return key.item() if type(key).__module__ == "numpy" else key, self._part(item)

    def _items(self, items: Any, length: int, prepare: Any) -> list[Any]:
        backwards = self._from_end and not isinstance(items, set | frozenset)
        kept: list[Any] = []
        for item in reversed(items) if backwards else items:
            if self._left < 0 and len(kept) >= _ALWAYS_KEPT:
                self._note_cut(length)
                break
            kept.append(prepare(item))
        return kept[::-1] if backwards else kept

    def _note_cut(self, length: int) -> None:
        self.is_partial, self.longest = True, max(self.longest, length)

    def _listed(self, iterator: Iterator[Any]) -> list[Any]:
        if id(iterator) not in self._iterated:
            self._iterated[id(iterator)] = list(itertools.islice(iterator, MAX_TEXT_CHARS + 1))
        if len(self._iterated[id(iterator)]) > MAX_TEXT_CHARS:
            raise TooManyItems
        return self._iterated[id(iterator)]

    def _rows(self, table: Any) -> Any:
        """Some rows of a DataFrame or an array, as the same type."""
        shape = getattr(table, "shape", ())
        if not shape:
            return table
        row_size = 2 * max(1, getattr(table, "size", 0) // (shape[0] or 1), *shape[1:])
        row_size += sum(len(str(name)) + 3 for name in getattr(table, "columns", ()))
        count = max(self._left // row_size, 0) + _ALWAYS_KEPT
        self._left -= min(count, shape[0]) * row_size
        if count >= shape[0]:
            return table
        self._note_cut(shape[0])
        rows = getattr(table, "iloc", table)
        return rows[-count:] if self._from_end else rows[:count]

    def _instance(self, value: Any) -> Any:
        self.has_instances = True
        config = getattr(value, "model_config", {})
        self.declines_aliases |= config.get("serialize_by_alias") is False
        result = value
        for name in fields_of(type(value)):
            self._left -= len(name) + 3
            item = getattr(value, name, None)
            if (part := self._part(item)) is not item:
                result = copy.copy(value) if result is value else result
                object.__setattr__(result, name, part)
        return result

    def _placeholder(self, file: File) -> File:
        """A small File that passes the return type in the place of `file`, and is found again."""
        self._prefix = self._prefix or os.urandom(8).hex()
        token = f"{self._prefix}-{id(file)}"
        self._placeholders[token] = file
        return File(token.encode(), file.media_type, file.name)

    def describe_files(self, result: Any) -> Any:
        """The JSON of a result, with a description of each file in place of its placeholder."""
        if isinstance(result, list):
            return list(map(self.describe_files, result))
        if not isinstance(result, dict):
            return result
        token = result.get("data")
        if isinstance(token, str) and token in self._placeholders:
            file = self.files[token] = self._placeholders[token]
            return {"file": file.name, "media_type": file.media_type, "bytes": len(file.data)}
        return {key: self.describe_files(item) for key, item in result.items()}


def _readable(data: bytes | bytearray) -> bytes | bytearray:
    try:
        data.decode()
    except UnicodeError:
        return f"<{len(data):,} bytes of binary data, left out>".encode()
    return data


def is_convertible(cls: type) -> bool:
    """Whether a class offers its content as plain values, as tables and arrays do."""
    return any(hasattr(cls, name) for name in _CONVERTERS)


def to_plain(value: Any, *, whole: bool) -> Any:
    """Plain values for an object that Pydantic does not know.

    One that has none is named in its place, so that it does not withhold the rest of the result,
    unless it is the `whole` result.
    """
    cls = type(value)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return _pandas_to_plain(value)
    if cls.__module__ == "numpy" and hasattr(value, "dtype"):
        if value.dtype.kind in "Mm":  # `tolist` would give times as counts of nanoseconds.
            return value.astype(str).tolist()
        if value.dtype.kind == "f" and value.dtype.itemsize != 8:  # Keep 0.1 from growing digits.
            return value.astype(str).astype(float).tolist()
    for name in _CONVERTERS:
        if hasattr(cls, name):
            return getattr(value, name)()
    if isinstance(value, Mapping) or (hasattr(cls, "keys") and hasattr(cls, "__getitem__")):
        return dict(value)
    if any("__str__" in vars(base) for base in cls.__mro__[:-1]):
        return str(value)
    if whole:
        raise TypeError
    return f"<{cls.__name__}, which JSON cannot hold>"


def _pandas_to_plain(table: Any) -> Any:
    """Rows as objects. The index becomes columns too, unless it only numbers the rows."""
    numbered = table.index.dtype.kind == "i" and table.index.names == [None]
    if table.ndim == 1:
        cells = table.astype(object).where(table.notna(), None).tolist()
        if type(table.index).__name__ == "RangeIndex":
            return cells
        if table.index.is_unique:
            return dict(zip(map(str, table.index), cells, strict=True))
        table = table.to_frame()
    if not numbered:
        table = table.reset_index(allow_duplicates=True)
    names = _distinct(map(str, table.columns))
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return [dict(zip(names, row, strict=True)) for row in rows]


def _distinct(names: Iterable[str]) -> list[str]:
    """Column names, with a number after each repeat, since JSON has each key only once."""
    distinct: dict[str, None] = {}
    for name in names:
        options = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(1)))
        distinct[next(option for option in options if option not in distinct)] = None
    return list(distinct)
