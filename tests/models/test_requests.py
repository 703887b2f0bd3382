"""What is sent: valid for the official SDKs, whatever the history holds."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.oracle import PARAMS, fits
from models.support import PROTOCOLS, Listener, answered, ask

from sureloop.concurrency import run_sync
from sureloop.models import Reply, Result, Results, ToolCall, UserMessage, call
from sureloop.testing.provider import Raw, StandIn, Turn, error

THOUGHT = Turn("Looking.", [call("weather", city="Oslo"), call("weather", city="Rome")], "Both.")


@pytest.fixture(scope="module")
def shared():
    with StandIn(then="Hi") as provider:
        yield provider


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("tool_mode", ["native", "json"])
@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    replies=st.lists(
        st.builds(
            Reply,
            text=st.sampled_from(["Hi", " ", "\ud83d", "\x00"]),
            model=st.sampled_from(["local:stand-in", "other:model"]),
            native=st.sampled_from([None, "odd", {"another protocol": [1]}]),
            calls=st.lists(
                st.builds(
                    ToolCall,
                    tool=st.sampled_from(["weather", "", "a.b c", "x" * 99, "\ud83d"]),
                    arguments=st.sampled_from(
                        ["{}", "", '{"a', "[]", '{"a":NaN}', '{"a":"\ud83d"}']
                    ),
                    provider_id=st.sampled_from(["", "a", "b", "c"]),
                ),
                max_size=3,
            ),
        ),
        max_size=4,
    ),
    streamed=st.booleans(),
)
def test_any_history_makes_a_valid_request(shared, protocol, tool_mode, replies, streamed):
    history = [message for n, reply in enumerate(replies) for message in answered(reply, n)]
    request = ask(*history, UserMessage(""), stream=Listener() if streamed else None)
    run_sync(shared.model(protocol, tool_mode=tool_mode).reply(request))  # It checks the ids.
    body = shared.requests[-1].body
    assert fits(body, PARAMS[protocol])
    assert not any(odd in json.dumps(body) for odd in ("NaN", '"name": ""', '"text": " "'))


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_oracle_refuses_a_wrong_request(shared, protocol):
    await shared.model(protocol).reply(ask())
    body = shared.requests[-1].body
    assert not fits(body | {"extra": 1}, PARAMS[protocol])
    assert not fits(body | {"tools": [body["tools"][0] | {"extra": 1}]}, PARAMS[protocol])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_reasoning_goes_back_to_its_own_model_alone(protocol, streamed):
    with StandIn(THOUGHT, then="Hi") as provider:
        reply = await provider.model(protocol).reply(ask(stream=Listener() if streamed else None))
        request = ask(*answered(reply))
        await provider.model(protocol).reply(request)
        await provider.model(protocol, name="other").reply(request)
        for other in set(PROTOCOLS) - {protocol}:
            await provider.model(other).reply(request)
    _, own, *others = (json.dumps(got.body) for got in provider.requests)
    assert THOUGHT.signature in own and "Both." in own and "call_1_1" in own
    assert own.count("Looking.") == 1
    assert not any(THOUGHT.signature in sent for sent in others)
    assert "Looking." not in json.dumps(reply.native) and "Oslo" not in json.dumps(reply.native)
    if protocol != "chat":  # There, reasoning is other providers' extension.
        assert fits(provider.requests[1].body, PARAMS[protocol])


async def test_interleaved_blocks_go_back_in_order():
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "s1"},
        {"type": "text", "text": "One ☀"},
        {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "redacted_thinking", "data": "s2"},
        {"type": "text", "text": "Two"},
    ]
    with StandIn(Raw(json.dumps({"content": blocks})), "Hi") as provider:
        model = provider.model("anthropic")
        reply, results = answered(await model.reply(ask()))
        await model.reply(ask(reply, Results((Result(results.results[0].call, "denied", "No"),))))
    _, sent, told = provider.requests[1].body["messages"]
    assert sent["content"] == blocks
    assert told["content"][0]["is_error"] is True


async def test_thinking_bound_to_changed_history_is_dropped_from_then_on():
    bound = error(400, "messages.1.content.0: The block is bound to a different conversation.")
    with StandIn(bound, then="Hi") as provider:
        model = provider.model("anthropic", retries=0, headers={"Anthropic-Beta": "mine"})
        await model.reply(ask())
        await model.reply(ask())
    for got in provider.requests[1:]:
        assert got.body["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
        assert got.headers["anthropic-beta"] == "mine,thinking-binding-controls-2026-08-01"


async def test_providers_that_demand_reasoning_get_a_placeholder(shared):
    request = ask(*answered(Reply(calls=THOUGHT.calls, model="other:model")))
    await shared.model(provider="deepseek").reply(request)
    assert shared.requests[-1].body["messages"][2]["reasoning_content"] == ""
    await shared.model(provider="gemini").reply(request)
    first, second = shared.requests[-1].body["messages"][2]["tool_calls"]
    assert first["extra_content"]["google"]["thought_signature"] and "extra_content" not in second


async def test_a_signature_on_a_call_goes_back_on_that_call():
    entry = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    calls = [entry | {"extra_content": {"google": {"thought_signature": "s"}}}, entry | {"id": "b"}]
    with StandIn(Raw(json.dumps({"choices": [{"message": {"tool_calls": calls}}]})), "Hi") as p:
        model = p.model(provider="gemini")
        await model.reply(ask(*answered(await model.reply(ask()))))
    assert p.requests[1].body["messages"][2]["tool_calls"] == calls


async def test_a_shortened_result_keeps_the_id_of_its_call():
    same = ToolCall("weather", provider_id="call_0")
    with StandIn(same, same, then="Hi") as provider:
        model = provider.model()
        first = answered(await model.reply(ask()), 0)
        reply, results = answered(await model.reply(ask(*first)), 1)
        await model.reply(ask(*first, reply, results))
        assert (await model.reply(ask(reply, Results(results.results)))).text == "Hi"


async def test_defaults_store_nothing_and_cache_the_prompt(shared):
    await shared.model("responses").reply(ask())
    assert shared.requests[-1].body["store"] is False
    await shared.model("anthropic").reply(ask())
    body = shared.requests[-1].body
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}


async def test_settings_go_as_given(shared):
    given = {"max_tokens": 64_000, "cache_control": None, "made_up": {"a": None}}
    await shared.model("anthropic", settings=given).reply(ask())
    body = shared.requests[-1].body
    assert (body["max_tokens"], body["made_up"], body["stream"]) == (64_000, {"a": None}, True)
    assert "cache_control" not in json.dumps(body)


async def test_the_official_clients_understand_the_stand_in():
    import anthropic
    import openai

    hello = [{"role": "user", "content": "Hi"}]
    with StandIn(then=THOUGHT) as provider:
        async with openai.AsyncOpenAI(base_url=provider.url, api_key="none") as client:
            async with client.chat.completions.stream(model="m", messages=hello) as stream:
                message = (await stream.get_final_completion()).choices[0].message
            assert (message.content, len(message.tool_calls)) == ("Looking.", 2)
            async with client.responses.stream(model="m", input="Hi") as stream:
                assert (await stream.get_final_response()).output_text == "Looking."
        url = provider.url.removesuffix("/v1")
        async with (
            anthropic.AsyncAnthropic(base_url=url, api_key="none") as client,
            client.messages.stream(model="m", messages=hello, max_tokens=9) as stream,
        ):
            assert (await stream.get_final_message()).content[3].input == {"city": "Rome"}
