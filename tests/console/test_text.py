"""Which characters are spelled out: those that can deceive, and no others."""

import pytest

from sureloop.text import visible

SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.mark.parametrize(
    "text",
    [
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645 PDF\u200c\u0647\u0627",  # Persian.
        "\u05e9\u05dc\u05d5\u05dd PayPal\u200f!",  # Hebrew, with a mark after a Latin word.
        "\u0915\u094d\u200d\u0937",  # Devanagari.
        "\u0e2a\u0e27\u0e31\u0e2a\u200b\u0e14\u0e35",  # Thai.
        "山田\u3000太郎 葛\U000e0100城",
        "Prix\u00a0: 1\u202f200\u2009€",
        "👩🏽\u200d💻 🏳\ufe0f\u200d🌈 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3 \U0001fae8" + SCOTLAND,
        "a\tb\nc",
    ],
)
def test_ordinary_writing_is_left_as_it_is(text):
    assert visible(text) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("pay\u202e001", r"pay\u202e001"),
        ("\u05d0\u2067b", "\u05d0" + r"\u2067b"),
        ("ja\u200dne\u200c@co\u200b.c\xadom", r"ja\u200dne\u200c@co\u200b.c\xadom"),
        ("10\u200f 20", r"10\u200f 20"),
        ("\u05d0\u200f\u200e", "\u05d0\u200f" + r"\u200e"),
        ("\u0645\u200c\u200c\u200d", "\u0645\u200c" + r"\u200c\u200d"),
        ("a\ufe0f 😀\ufe0f\ufe0f\U000e0101", "a\\ufe0f 😀\ufe0f\\ufe0f\\U000e0101"),
        (SCOTLAND + "\U000e0068", SCOTLAND + r"\U000e0068"),
        ("\x1b[2J\r\x85\u2028\u3164\u200a", r"\x1b[2J\r\x85\u2028\u3164\u200a"),
    ],
)
def test_what_can_deceive_is_spelled_out(text, shown):
    assert visible(text) == shown
