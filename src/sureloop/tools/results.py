"""Checking what a tool returned against its return annotation."""

import dataclasses
from functools import cached_property
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json

from sureloop.errors import UsageError
from sureloop.limits import MAX_TEXT_CHARS
from sureloop.text import clean, dumps, shorten


class BadOutput(Exception):
    """The text says where a result is wrong, and quotes none of it."""


class ResultType:
    def __init__(self, kind: Any, owner: str) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
        except PydanticUserError:
            raise UsageError(f"{owner}: its return type must be one that JSON can hold.") from None

    def as_json(self, value: Any) -> Any:
        """The value to record, or else `BadOutput`."""
        try:
            valid = self._adapter.validate_python(value)
            if type(valid) is str:
                return shorten(clean(valid), MAX_TEXT_CHARS)
            text = dumps(self._dump(valid))
            result = from_json(text)
            # Pydantic trusts an instance, though it may never have been checked, or have changed.
            faults = self.schema.iter_errors(result) if _holds_instance(value) else ()
            fault = next(iter(faults), None)
        except ValidationError as error:
            first = error.errors()[0]
            raise _bad(first["loc"], first["type"]) from None
        except Exception as error:
            raise _bad((), type(error).__name__) from None
        if fault:
            raise _bad(fault.absolute_path, fault.validator)
        if len(text) > MAX_TEXT_CHARS and len(long := text.decode()) > MAX_TEXT_CHARS:
            return shorten(long, MAX_TEXT_CHARS)
        return result

    def _dump(self, valid: Any) -> Any:
        try:
            return self._adapter.dump_python(valid, mode="json", by_alias=True, warnings="error")
        except UnicodeError:  # A lone surrogate, which `dumps` replaces.
            return self._adapter.dump_python(valid, by_alias=True, warnings="error")

    @cached_property
    def schema(self) -> Any:
        from jsonschema import Draft202012Validator

        try:
            return Draft202012Validator(self._adapter.json_schema(mode="serialization"))
        except PydanticUserError:  # A type of the user's own that describes no schema.
            return Draft202012Validator({})


def _holds_instance(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_instance, value.values() if isinstance(value, dict) else value))
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def _bad(path: Any, rule: object) -> BadOutput:
    return BadOutput(shorten(f"result{''.join(f'.{step}' for step in path)}: {rule}", 200))
