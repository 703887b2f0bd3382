"""Checks a request against the official SDKs' parameter types, allowing no unknown field."""

import functools
import types
import typing
from collections.abc import Iterable, Mapping

import typing_extensions
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams

PARAMS = {
    "chat": CompletionCreateParams,
    "responses": ResponseCreateParams,
    "anthropic": MessageCreateParams,
}


@functools.cache
def _fields(shape):
    hints = typing_extensions.get_type_hints(shape, include_extras=True)
    required = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}
    return typing_extensions.get_type_hints(shape), required


def fits(value, shape) -> bool:
    """Pydantic would not do: it checks an Iterable only when someone iterates over it."""
    origin, inner = typing.get_origin(shape), typing.get_args(shape)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, choice) for choice in inner)
    if origin is typing.Literal:
        return value in inner
    if typing_extensions.is_typeddict(shape):
        fields, required = _fields(shape)
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(fits(item, fields[name]) for name, item in value.items())
        )
    if origin and issubclass(origin, Mapping):
        return isinstance(value, dict)
    if origin and issubclass(origin, Iterable):
        return isinstance(value, list) and all(fits(item, inner[0]) for item in value)
    if isinstance(shape, typing_extensions.TypeAliasType):
        return fits(value, shape.__value__)
    return isinstance(value, int | float if shape is float else shape)
