"""Ollama's own API, which refuses a prompt that does not fit."""

import json

import pytest
from models.support import Listener, answered, ask
from models.test_files import INVOICE, SCAN, attached, returned

from sureloop.models import ModelError, Ollama, Usage, UserMessage, call, from_string
from sureloop.testing.provider import Raw, StandIn, Turn, error

TOO_LONG = Raw('{"error": "the input length exceeds the context length"}', 400)


@pytest.mark.parametrize("streamed", [False, True])
async def test_calls_reasoning_and_text(monkeypatch, streamed):
    turn = Turn("Let me see.", [call("weather", city=c) for c in ("Oslo", "Rome")], "Both.")
    listener = Listener() if streamed else None
    with StandIn(turn, "Sunny", provider="ollama") as provider:
        monkeypatch.setenv("OLLAMA_HOST", provider.url)
        model = from_string("ollama:small")
        reply = await model.reply(ask(stream=listener))
        assert (await model.reply(ask(*answered(reply)))).text == "Sunny"
    assert (reply.text, reply.usage) == ("Let me see.", Usage(10, 5))
    assert [json.loads(c.arguments)["city"] for c in reply.calls] == ["Oslo", "Rome"]
    assert not listener or listener.deltas == ["Let ", "me ", "see."]
    got = provider.requests[1]
    assert (got.path, got.body["truncate"], got.body["shift"]) == ("/api/chat", False, False)
    assert got.body["messages"][2]["thinking"] == "Both."
    assert got.body["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}


async def test_settings_keep_their_chat_completions_spelling():
    given = {"max_tokens": 9, "stop": "x", "options": {"top_k": 3}, "reasoning_effort": "none"}
    with StandIn("Hi", provider="ollama") as provider:
        await Ollama(
            "m", provider.url, settings=given, context_tokens=9000, tool_mode="json"
        ).reply(ask())
    body = provider.requests[0].body
    options = {"num_predict": 9, "stop": ["x"], "top_k": 3, "num_ctx": 9000, "temperature": 0}
    assert (body["options"], body["think"], "anyOf" in body["format"]) == (options, False, True)


@pytest.mark.parametrize("full", [TOO_LONG, Turn("Hm", usage=Usage(4000, 96), cut_off=True)])
async def test_the_servers_default_window_is_enlarged_once_it_is_full(full):
    with StandIn("Hi", full, "Hi", TOO_LONG, provider="ollama") as provider:
        model = provider.model("ollama")
        assert model.context_tokens == 32_768
        assert [(await model.reply(ask())).text for _ in range(2)] == ["Hi", "Hi"]
        with pytest.raises(ModelError) as raised:
            await model.reply(ask())
    assert raised.value.reason == "context_overflow"
    windows = [got.body["options"].get("num_ctx") for got in provider.requests]
    assert windows == [None, None, 32_768, 32_768]


async def test_a_window_that_the_modelfile_sets_is_respected():
    with StandIn(Turn("Hm", cut_off=True), provider="ollama", context_tokens=500) as provider:
        model = Ollama("m", provider.url)
        assert "output limit" in (await model.reply(ask())).problem
        with pytest.raises(ModelError, match="too long"):
            await model.reply(ask(UserMessage("word " * 500)))
    assert (model.context_tokens, len(provider.requests)) == (500, 2)


async def test_images_are_sent_and_what_ollama_would_drop_is_refused(monkeypatch):
    with StandIn(then="Hi", provider="ollama") as provider:
        for request in (attached(SCAN), returned(SCAN)):
            await provider.model("ollama").reply(request)
            assert len(provider.requests[-1].body["messages"][-1]["images"]) == 1
        with pytest.raises(ModelError, match=r"cannot read 'invoice\.pdf'"):
            await provider.model("ollama").reply(attached(SCAN, INVOICE))
        blind = Raw('{"version": "1", "capabilities": ["completion"]}')
        monkeypatch.setattr(provider._server, "describe", lambda path: blind)
        with pytest.raises(ModelError, match=r"cannot read 'scan\.png'"):
            await provider.model("ollama").reply(attached(SCAN))
    assert len(provider.requests) == 2


async def test_a_server_that_is_starting_is_not_taken_for_another_kind(monkeypatch):
    with StandIn("Hi", provider="ollama") as provider:
        monkeypatch.setattr(provider._server, "describe", lambda path: error(503))
        await provider.model("ollama").reply(ask())
    assert provider.requests[0].path == "/api/chat"


async def test_a_server_that_is_down_has_no_known_window():
    with StandIn(provider="ollama") as provider:
        model = provider.model("ollama", retries=0)
    assert model.context_tokens is None
    with pytest.raises(ModelError, match="ollama serve"):
        await model.reply(ask())
