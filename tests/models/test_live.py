"""A real model through each protocol. `scripts/local-model` serves it."""

import pytest
from models.support import Listener, ask

from sureloop.models import Anthropic, ChatCompletions, Request, Responses, UserMessage, from_string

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
