"""Reading the JSON that a model writes, strictly."""

import json
import math
import sys
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from sureloop.limits import MAX_NESTING, MAX_TEXT_CHARS
from sureloop.text import shorten


class Invalid(Exception):
    """The text names each field that is wrong, and says how to correct it."""


class Rounded(float):
    """A number that was written with more digits than a float is sure to hold."""


def parse(text: str) -> Any:
    """Read whole, plain JSON of bounded size. Nothing is repaired or completed."""
    if len(text) > MAX_TEXT_CHARS:
        raise Invalid(f"The JSON is longer than {MAX_TEXT_CHARS:,} characters. Send less.")
    too_deep = f"The JSON is nested more than {MAX_NESTING} deep. Flatten it."
    try:
        data = _DECODER.decode(text)
    except RecursionError:
        raise Invalid(too_deep) from None
    except ArithmeticError:  # An exponent too long even for a Decimal.
        raise Invalid("A number is too close to zero. Give 0 if you mean that.") from None
    except ValueError as error:
        raise Invalid(f"That is not valid JSON ({error}). Send it again, whole.") from None
    if text.count("{") + text.count("[") > MAX_NESTING and _depth(data) > MAX_NESTING:
        raise Invalid(too_deep)
    if "\\u" in text:
        try:
            json.dumps(data, ensure_ascii=False).encode()
        except UnicodeError:
            raise Invalid("A string holds half of a surrogate pair. Leave that out.") from None
    return data


def parse_arguments(text: str) -> dict[str, Any]:
    data = parse(text.strip() or "{}")
    if not isinstance(data, dict):
        raise Invalid("The arguments must be a JSON object, with one field for each parameter.")
    return data


def parse_answer(text: str) -> Any:
    """Models like to put JSON in a code fence."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    return parse(text)


def _number(text: str) -> float | int:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{shorten(text, 20)} is not a finite number")
    if Decimal(text) != Decimal(repr(number)):
        return Rounded(number)
    if abs(number) < 2**53 and number.is_integer():
        return int(number)
    # An HTTP server or another framework may have read it into a float on its way here.
    return number if float(f"{number:.{sys.float_info.dig}g}") == number else Rounded(number)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a field is given twice")
    return fields


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_number, object_pairs_hook=_object)


def _inside(data: Any) -> Iterable[Any]:
    return data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()


def _depth(data: Any) -> int:
    depth, level = 0, [data]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth, level = depth + 1, [inner for item in level for inner in _inside(item)]
    return depth
