"""A real model through each protocol. `scripts/local-model` serves it."""

import json

import pytest
from models.support import Listener, ask

from sureloop.models import (
    Anthropic,
    ChatCompletions,
    ModelError,
    Request,
    Responses,
    UserMessage,
    from_string,
)

pytestmark = pytest.mark.model


@pytest.mark.parametrize(
    ("protocol", "limit"),
    [(ChatCompletions, "max_tokens"), (Responses, "max_output_tokens"), (Anthropic, "max_tokens")],
)
async def test_a_streamed_answer(protocol, limit):
    model = protocol("smollm2", provider="ollama", settings={limit: 60, "temperature": 0})
    listener = Listener()
    question = UserMessage("What is the capital of France?")
    reply = await model.reply(Request("Answer in one sentence.", [question], stream=listener))
    assert "Paris" in reply.text and reply.text == listener.text
    assert len(listener.deltas) > 1
    assert reply.usage.input_tokens and reply.usage.output_tokens and not reply.problem


async def test_a_model_without_tool_calling_is_switched_to_json():
    model = from_string("ollama:smollm2", settings={"max_tokens": 60, "temperature": 0})
    reply = await model.reply(ask())
    assert model.tool_mode == "json"
    assert not reply.problem and (reply.calls or reply.text)


async def test_a_prompt_that_does_not_fit_is_refused_and_not_cut():
    model = from_string("ollama:smollm2")
    with pytest.raises(ModelError) as raised:
        await model.reply(Request(messages=[UserMessage("word " * 9000)]))
    assert (raised.value.reason, model.context_tokens) == ("context_overflow", 8192)


async def test_a_typed_answer_is_held_to_its_schema():
    schema = {"type": "object", "properties": {"n": {"enum": ["four", "five"]}}, "required": ["n"]}
    model = from_string("ollama:smollm2", settings={"max_tokens": 40, "temperature": 0})
    request = Request(messages=[UserMessage("What is 2 + 2?")], output_schema=schema)
    reply = await model.reply(request)
    assert not reply.problem and json.loads(reply.text)["n"] in ("four", "five")
