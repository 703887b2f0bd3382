"""JSON that is written back with every digit that it was read with.

A call's arguments are validated from their text, so changing their wrapping must not round a
number or merge two fields of one name.
"""

import json
from typing import Any

NOT_JSON: Any = object()


class _Number(float):
    def __init__(self, text: str) -> None:
        self.text = text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("A field that is given twice has two readings.")
    return fields


_DECODER = json.JSONDecoder(
    parse_float=_Number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=_unique
)
_LENIENT_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_unique, strict=False)
_BODY_DECODER = json.JSONDecoder(parse_float=_Number)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def read(text: str) -> Any:
    """The value that the whole text holds, or else NOT_JSON."""
    value, rest = read_start(text.strip())
    return NOT_JSON if rest else value


def read_leniently(text: str) -> Any:
    """Like `read`, but a string may hold raw line breaks, and whole numbers are plain ints."""
    try:
        return _LENIENT_DECODER.decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def read_body(text: str) -> Any:
    """A provider's JSON, which may hold arguments as an object. It raises as `json.loads` does."""
    return _BODY_DECODER.decode(text)


def read_start(text: str) -> tuple[Any, str]:
    """The value that the text starts with, and the rest of the text."""
    try:
        value, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON, text
    return value, text[end:]


def write(value: Any, space: str = "") -> str:
    """The JSON text of a value, with `space` after each comma and colon."""
    if isinstance(value, dict):
        fields = [f"{write(k)}:{space}{write(v, space)}" for k, v in value.items()]
        return "{" + f",{space}".join(fields) + "}"
    if isinstance(value, list):
        return "[" + f",{space}".join([write(item, space) for item in value]) + "]"
    if isinstance(value, _Number):
        return value.text
    # Half of a surrogate pair stays escaped, for validation to refuse.
    return _ENCODER.encode(value).encode(errors="backslashreplace").decode()
