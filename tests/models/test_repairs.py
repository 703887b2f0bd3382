"""Damaged wrapping is read, and text that is not the answer is kept out of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.support import ask

from sureloop.models import Reply, ToolCall, ToolSpec
from sureloop.models.repairs import repair

PLACE = {"type": "object", "properties": {"at": {"type": "array", "items": {"type": "number"}}}}
STOCK = ToolSpec(
    "stock",
    "Count.",
    {
        "type": "object",
        "properties": {
            "n": {"type": "integer"},
            "note": {"type": "string"},
            "anything": {},
            "place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
            "either": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "string"}]},
            "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        },
        "additionalProperties": False,
        "$defs": {"Place": PLACE},
    },
)
TYPED = {"type": "object", "properties": {"n": {"type": "integer"}}}
CALL = '{"name": "stock", "arguments": {"n": 1}}'


def repaired(reply, **fields):
    request = ask(tools=[STOCK], **fields)
    once = repair(reply, request)
    assert repair(once, request) is once
    return once


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("null", "{}"),
        ("", "{}"),
        ('""', "{}"),
        ("{}{}", "{}"),
        (r'"{\"n\": 1}"', '{"n":1}'),
        (r'"\"{\\\"n\\\": 1}\""', '{"n":1}'),
        ('{}{"n": 1}', '{"n":1}'),
        ('{"n": 1} {}', '{"n":1}'),
        ('```json\n{"n": 1}\n```', '{"n":1}'),
        (CALL, '{"n":1}'),
        (r'{"place": "{\"at\": \"[1.10, 1e999]\"}"}', '{"place":{"at":[1.10,1e999]}}'),
        (r'{"places": "[\"{}\"]", "n": "5", "note": "{}"}', '{"places":[{}],"n":"5","note":"{}"}'),
        (r'{"places": "[]", "note": "é\ud83d"}', r'{"places":[],"note":"é\ud83d"}'),
    ],
)
def test_wrapping_is_removed(sent, read):
    [call] = repaired(Reply(calls=(ToolCall("stock", sent, "p1"),))).calls
    assert call == ToolCall("stock", read, "p1")


@pytest.mark.parametrize(
    "sent",
    [
        '{"n": 1',
        '{}{"n": 1',
        r'"{\"n\": 1"',
        '{"n": 1}{"n": 2}',
        '{"n": "5"}',
        '{"n": "[5]"}',
        '{"place": "[]"}',
        '{"place": "{"}',
        '{"note": "{}", "either": "{}", "anything": "{}", "unknown": "{}"}',
        '{"place": "{}", "n": 1, "n": 2}',
        '{"name": "other", "arguments": {}}',
        "[]",
        "[" * 100_000,
    ],
    ids=lambda sent: sent[:40],
)
def test_nothing_is_guessed(sent):
    reply = Reply(calls=(ToolCall("stock", sent),))
    assert repaired(reply) is reply


@pytest.mark.parametrize(
    "name", ["functions.stock", "functions.stock:0", "default_api:stock", "stock<|channel|>json"]
)
def test_a_template_around_the_name_is_removed(name):
    assert repaired(Reply(calls=(ToolCall(name),))).calls[0].tool == "stock"


@pytest.mark.parametrize("name", ["stocks", "Stock", "warehouse.stock", "functions.other", ""])
def test_another_name_stays_unknown(name):
    assert repaired(Reply(calls=(ToolCall(name),))).calls[0].tool == name


@pytest.mark.parametrize("schema", [None, TYPED])
@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"[{CALL}]",
        f"Let me check. {CALL}",
        f"Let me check.\n```json\n{CALL}\n```",
        f"I will look.\n<tool_call>\n{CALL}\n</tool_call>",
        '<tool_call>{"name": "sto',
        "Checking. <function=stock><parameter=n>1</parameter></function>",
        '[TOOL_CALLS]stock{"n": 1}',
        '{"tool_calls": [{"function": {"name": "functions.stock", "arguments": "{}"}}]}',
        "[stock(n=1)]",
        "```tool_code\nprint(default_api.stock(n=1))\n```",
    ],
)
def test_a_call_in_text_is_sent_back_and_not_run(text, schema):
    reply = repaired(Reply(text), output_schema=schema)
    assert "nothing was run" in reply.problem and not reply.calls


@pytest.mark.parametrize(
    "text",
    [
        "I used stock(n=1) and found 3.",
        "stock (the item is out)",
        f"The call was {CALL}, and it gave 3.",
        "Qwen wraps a call to stock in `<tool_call>` tags, as for stock.",
        '{"name": "stock", "count": 3}',
        "The tag `</think>` ends reasoning, and </think> is not shown.",
        "Write <think>this</think> first.",
        '{"tag": "a</think>b"}',
        'Here:\n```json\n{"n": 1}\n```',
    ],
)
def test_an_ordinary_answer_is_left_alone(text):
    reply = Reply(text)
    assert repaired(reply) is reply


def test_a_typed_answer_may_have_the_shape_of_a_call():
    schema = {"type": "object", "properties": {"name": {}, "arguments": {}}}
    assert not repaired(Reply(CALL), output_schema=schema).problem


@pytest.mark.parametrize(
    "text",
    ["Hm.\n</think>\n\n42", "Hm.</think>42", "<think>Hm. </think> 42", "a</think>b</think>42"],
)
def test_reasoning_is_not_the_answer(text):
    assert repaired(Reply(text)).text == "42"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('Sure!\n```json\n{"n": 1}\n```\nAnything else?', '{"n": 1}'),
        ('Sure: ```{"n": "```"}```', '{"n": "```"}'),
        ('```python\nx = 1\n```\nSo:\n```JSON\r\n{"n": 1}\r\n```', '{"n": 1}'),
        ("So:\n```\n42\n```", "42"),
        ('Either\n```\n{"n": 1}\n```\nor\n```\n{"n": 2}\n```', None),
        ('{"n": "```1```"}', None),
    ],
)
def test_prose_around_one_fenced_typed_answer_is_dropped(text, answer):
    assert repaired(Reply(text), output_schema=TYPED).text == (answer or text)


PIECES = ["{}", "{", "}", '"', "```", "\n", " ", "</think>", "<think>", "null", CALL, "1", "json"]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from([None, TYPED]))
def test_any_reply_is_repaired_at_most_once(text, schema):
    repaired(Reply(text), output_schema=schema)
    repaired(Reply(calls=(ToolCall("stock", text),)))
