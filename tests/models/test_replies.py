"""Synthetic replies, for what no recording shows."""

import json

import pytest
from models.support import PROTOCOLS, Listener, answered, ask, play, sse

from sureloop.models import ModelError, ToolCall, Usage, call
from sureloop.testing.provider import Raw, StandIn, Turn, error

OSLO, ROME = '{"city":"Oslo"}', '{"city":"Rome"}'


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return Listener() if request.param else None


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def piece(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_text_parallel_calls_and_cache_tokens(protocol, stream):
    calls = [call("weather", city="Oslo"), call("weather", city="Rome")]
    usage = Usage(100, 20, None, 60, 30)
    reply = await play(protocol, Turn("Ser på været ☀", calls, usage=usage), stream=stream)
    assert (reply.text, reply.usage, reply.model) == ("Ser på været ☀", usage, "local:stand-in")
    assert [c.arguments for c in reply.calls] == [OSLO, ROME]
    assert reply.native is None
    if stream:
        assert stream.deltas == ["Ser ", "på ", "været ", "☀"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("arguments", [OSLO, OSLO[:-3]])
async def test_a_cut_off_reply_has_no_calls_and_keeps_its_usage(protocol, arguments, stream):
    turn = Turn(calls=[ToolCall("weather", arguments)], reasoning="Hm.", cut_off=True)
    reply = await play(protocol, turn, stream=stream)
    assert "output limit" in reply.problem
    assert (reply.calls, reply.native, reply.usage.tokens) == ((), None, 15)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_unfinished_arguments_are_never_completed(protocol):
    reply = await play(protocol, ToolCall("weather", OSLO[:-2]), stream=Listener())
    assert reply.calls[0].arguments == OSLO[:-2]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_filtered_reply_is_a_refusal(protocol, stream):
    reply = await play(protocol, Turn(calls=[call("weather")], refusal=True), stream=stream)
    assert reply.refusal and not reply.calls


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", {"choices": [{"message": {"refusal": "No."}}]}),
        ("responses", {"output": [{"type": "message", "content": [{"refusal": "No."}]}]}),
        (
            "anthropic",
            {"content": [], "stop_reason": "refusal", "stop_details": {"explanation": "No."}},
        ),
    ],
)
async def test_a_refusal_says_why(protocol, body):
    reply = await play(protocol, Raw(json.dumps(body)))
    assert (reply.refusal, reply.text) == (True, "No.")


async def test_a_filtered_prompt_is_a_refusal():
    assert (await play("chat", error(400, "The prompt was filtered.", "content_filter"))).refusal


@pytest.mark.parametrize("reason", ["schema_enforcement_failed", "pause_turn", "not_yet_invented"])
async def test_no_call_survives_another_stop_reason(reason):
    body = {
        "content": [{"type": "tool_use", "name": "weather", "input": {}}],
        "stop_reason": reason,
    }
    reply = await play("anthropic", Raw(json.dumps(body)))
    assert reason in reply.problem and not reply.calls


async def test_a_reply_that_fills_the_window_is_an_overflow():
    with pytest.raises(ModelError) as raised:
        await play("anthropic", Raw('{"content":[],"stop_reason":"model_context_window_exceeded"}'))
    assert raised.value.reason == "context_overflow"


async def test_a_nan_argument_stays_for_validation_to_refuse():
    body = '{"content": [{"type": "tool_use", "name": "pay", "input": {"cents": NaN}}]}'
    assert "NaN" in (await play("anthropic", Raw(body))).calls[0].arguments


TWO_CALLS = {
    "no index": [
        piece(OSLO[:5], "weather", id="a"),
        piece(OSLO[5:]),
        piece(ROME, "weather", id="b"),
    ],
    "one index": [piece(OSLO, "weather", id="a", index=0), piece(ROME, "weather", id="b", index=0)],
    "one id": [piece(OSLO, "weather", id="a", index=0), piece(ROME, "weather", id="a", index=1)],
    "no index or id": [piece(OSLO, "weather", id=""), piece(ROME, "weather", id="")],
    "objects": [
        piece({"city": "Oslo"}, "weather", id="a"),
        piece({"city": "Rome"}, "weather", id="b"),
    ],
    "interleaved": [
        piece(OSLO[:5], "weather", id="a", index=0),
        piece(ROME[:5], "weather", id="b", index=1),
        piece(OSLO[5:], "", id="", index=0),
        piece(ROME[5:], "weather", id="b", index=1),
    ],
    "interleaved by id": [
        piece(OSLO[:5], "weather", id="a", index=0),
        piece(ROME[:5], "weather", id="b", index=0),
        piece(OSLO[5:], id="a", index=0),
        piece(ROME[5:], id="b", index=0),
    ],
    "a new id on each delta": [
        piece(OSLO[:5], "weather", id="a", index=0),
        piece(OSLO[5:], id="b", index=0),
        piece(ROME, "weather", id="c", index=1),
    ],
}


@pytest.mark.parametrize("deltas", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_streamed_calls_are_told_apart(deltas):
    reply = await play("chat", sse(*deltas, chunk("stop")))
    assert [(c.tool, c.arguments) for c in reply.calls] == [("weather", OSLO), ("weather", ROME)]


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\n<think>a </thin b</think>\n\nYes <think>", "Yes <think>"),
        ("<think>never closed", ""),
        ("<thin", "<thin"),
        ("<think>", ""),
        (" <b>Yes</b>", " <b>Yes</b>"),
    ],
)
async def test_leading_think_tags_are_not_text(written, shown, size):
    listener = Listener()
    deltas = [chunk(content=written[at : at + size]) for at in range(0, len(written), size)]
    reply = await play("chat", sse(*deltas, "[DONE]"), stream=listener)
    assert reply.text == listener.text == shown


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_event_framing(newline):
    text = '\ufeffdata:{"choices":\ndata: [{"delta":{"content":"a\u2028b"}}]}\n\n:\n\ndata: [DONE]'
    body = [bytes([byte]) for byte in text.replace("\n", newline).encode()]
    assert (await play("chat", Raw(body, content_type="text/event-stream"))).text == "a\u2028b"


async def test_a_finished_stream_need_not_close_cleanly():
    reply = await play(
        "chat", sse(chunk(content="Hi"), "[DONE]", broken=True, delay=0.02), retries=0
    )
    assert reply.text == "Hi"


async def test_a_server_that_does_not_stream_is_still_heard():
    listener = Listener()
    await play("chat", Raw('{"choices": [{"message": {"content": "Hi"}}]}'), stream=listener)
    assert listener.deltas == ["Hi"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "body",
    [
        "",
        "null",
        "[]",
        "{}",
        '{"choices":[],"output":5,"content":[5]}',
        "[" * 100_000,
        b"\xff\xfe{",
    ],
    ids=range(7),
)
async def test_nonsense_is_a_model_error(protocol, body):
    with pytest.raises(ModelError):
        await play(protocol, Raw(body), retries=0)


async def test_empty_arguments_sent_first_do_not_make_a_second_call():
    deltas = [piece(arguments, "weather", id="a", index=0) for arguments in ("{}", OSLO)]
    reply = await play("chat", sse(*deltas, chunk("stop")), stream=Listener())
    assert [call.arguments for call in reply.calls] == [OSLO]


async def test_a_listener_is_left_with_the_answer_alone():
    listener = Listener()
    reply = await play("chat", "Six sevens.\n</think>\n\n42", stream=listener)
    assert reply.text == listener.text == "42"


def said(phase, text):
    return {"type": "message", "id": phase, "phase": phase, "content": [{"text": text}]}


async def test_commentary_is_not_the_answer_and_goes_back_to_the_model():
    output, events = [said("commentary", "I will work it out."), said("final_answer", "42")], []
    for item in output:
        events.append({"type": "response.output_item.added", "item": item})
        events.append({"type": "response.output_text.delta", "delta": item["content"][0]["text"]})
    events.append({"type": "response.completed", "response": {"output": output}})
    listener = Listener()
    with StandIn(sse(*events), Raw(json.dumps({"output": output[:1]}))) as provider:
        model = provider.model("responses")
        reply = await model.reply(ask(stream=listener))
        unfinished = await model.reply(ask(*answered(reply)))
    assert (reply.text, listener.deltas, listener.discarded) == ("42", ["42"], [])
    sent = [(item["phase"], item["content"]) for item in provider.requests[1].body["input"][1:3]]
    assert sent == [("commentary", "I will work it out."), ("final_answer", "42")]
    assert "no final answer" in unfinished.problem and not unfinished.text


async def test_mistrals_thinking_goes_back_with_its_signature():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "s"}
    content = [thought, {"type": "text", "text": "Hi"}]
    with StandIn(sse(chunk("stop", content=content)), "Hi") as provider:
        model = provider.model()
        await model.reply(ask(*answered(await model.reply(ask()))))
    assert provider.requests[1].body["messages"][2]["content"] == content


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("anthropic", '{"content": [{"type": "tool_use", "id": "a", "name": "pay", "input": %s}]}'),
        (
            "chat",
            '{"choices": [{"message": {"tool_calls":'
            ' [{"id": "a", "function": {"name": "pay", "arguments": %s}}]}}]}',
        ),
    ],
)
async def test_arguments_that_come_as_an_object_keep_every_digit(protocol, body):
    arguments = '{"amount":12345678901234567.89,"rate":1e-400}'
    reply = await play(protocol, Raw((body % arguments).encode()))
    assert reply.calls[0].arguments == arguments
