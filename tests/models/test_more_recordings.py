"""Real replies that five more projects recorded. They lie beside the other recordings."""

import json
import os
from pathlib import Path

import pytest
from models.oracle import PARAMS, fits
from models.support import Listener, answered, ask

from sureloop.models import ModelError, Usage
from sureloop.testing.provider import Raw, StandIn

FIRST = os.environ.get("SURELOOP_RECORDINGS") or Path(__file__).parents[3] / "shared/recordings"
FILE = Path(FIRST).with_name("more-recordings") / "replies.jsonl"
if not FILE.is_file():
    pytest.skip("no more-recordings beside SURELOOP_RECORDINGS", allow_module_level=True)

CASES = [json.loads(line) for line in FILE.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def provider():
    with StandIn(then="Hi") as provider:
        yield provider


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["source"][-70:])
async def test_recording(provider, case):
    expected, listener = case["expected"], Listener()
    provider.replies.clear()
    provider.replies.append(Raw(case["body"], case["status"], case["content_type"]))
    model = provider.model(case["protocol"], retries=0, api_key="test-configured-key")
    if "error" in expected:
        with pytest.raises(ModelError, match=expected["says"]):
            await model.reply(ask())
        return
    reply = await model.reply(ask(stream=listener))
    prompt, total = expected["input_tokens"] or 0, expected.get("total_tokens") or 0
    assert reply.usage == Usage(
        prompt,
        max(expected["output_tokens"] or 0, total - prompt),
        reply.usage.cost_usd,
        expected["cache_read_tokens"] or 0,
        expected["cache_write_tokens"] or 0,
    )
    assert reply.refusal == (expected["finish"] in ("refusal", "content_filter"))
    assert bool(reply.problem) == (
        expected["finish"] in ("length", "max_tokens", "max_output_tokens")
    )
    if reply.refusal or reply.problem:
        assert not reply.calls
        return
    assert reply.text == listener.text == expected["text"]
    assert [
        {"id": call.provider_id, "name": call.tool, "arguments": json.loads(call.arguments)}
        for call in reply.calls
    ] == expected["calls"]
    await model.reply(ask(*answered(reply)))
    if case["protocol"] == "responses":
        assert fits(provider.requests[-1].body, PARAMS["responses"])
