"""Real replies, recorded by other projects. SURELOOP_RECORDINGS names their folder."""

import json
import os
import random
import re
from pathlib import Path

import pytest
from models.oracle import PARAMS, fits
from models.support import PROTOCOLS, Listener, answered, ask

from sureloop.models import ModelError
from sureloop.testing.provider import Raw, StandIn

FOLDER = Path(
    os.environ.get("SURELOOP_RECORDINGS") or Path(__file__).parents[3] / "shared/recordings"
)
if not FOLDER.is_dir():
    pytest.skip("no recordings: set SURELOOP_RECORDINGS to their folder", allow_module_level=True)

CASES = [
    json.loads(line) | {"protocol": protocol}
    for protocol in PROTOCOLS
    for line in (FOLDER / f"{protocol}.jsonl").read_bytes().splitlines()
]
# What each recorded error means (model-labelled), by the end of its id.
ERRORS = {
    "model_error: .* refused the API key": "757c 6f42 ce59 6efa 42b2 03d8 ded6 f10d cf9f 630c",
    "model_error: .* has no such model": "7aae 62f2 f61d 3eef cad0",
    "model_error: .* request was refused": "e3e2 c431 10d0 3cb3 3791 b0bf b77f",
    "model_unavailable: ": "7419 5fdd",
    "context_overflow: ": "e47d bac5 c8ad 41d2 41b6 fddd",
    "problem: The provider refused your reply": "64fc f8a1 6789 4a7d",
}


def cases(wanted):
    return pytest.mark.parametrize("case", [*filter(wanted, CASES)], ids=lambda case: case["id"])


@pytest.fixture(scope="module")
def provider():
    with StandIn() as provider:
        yield provider


def queue(provider, case, split=False):
    body, chunks, sizes = case["body"].encode(), [], random.Random(case["id"])
    at = 0
    while split and at < len(body):
        size = sizes.choice([1, 2, 3, 7, 50, 400, 3000])
        chunks.append(body[at : at + size])
        at += size
    provider.replies.clear()
    provider.replies.append(Raw(chunks or body, case["status"], case["content_type"]))
    return provider.model(case["protocol"], retries=0, api_key="test-configured-key")


@pytest.fixture(params=["whole", "split"])
def split(request, monkeypatch):
    """Chunks merge on their way through a socket, so splitting also makes each read stop at one."""
    if request.param == "split":
        from aiohttp import StreamReader

        async def one_chunk(self):
            return (await self.readchunk())[0]

        monkeypatch.setattr(StreamReader, "readany", one_chunk)
    return request.param == "split"


@cases(lambda case: "error" not in case["expect"])
async def test_reply(provider, case, split):
    listener, expect = Listener(), case["expect"]
    reply = await queue(provider, case, split).reply(
        ask(stream=listener if case["stream"] else None)
    )

    text = expect["text"]
    if "think-tags" in case["tags"]:
        text = text.partition("</think>")[2].lstrip()
    assert reply.text == text
    assert listener.text == (text if case["stream"] else "")
    assert [
        {"id": call.provider_id, "name": call.tool, "arguments": json.loads(call.arguments)}
        for call in reply.calls
    ] == expect["tool_calls"]
    output = expect["output_tokens"] or 0
    if "total-mismatch" in case["tags"]:
        output = json.loads(case["body"])["usage"]["total_tokens"] - expect["input_tokens"]
    assert reply.usage.input_tokens == (expect["input_tokens"] or 0)
    assert reply.usage.output_tokens == output
    assert bool(reply.usage.cache_read_tokens) == ("cache-read" in case["tags"])
    assert bool(reply.usage.cache_write_tokens) == ("cache-write" in case["tags"])
    assert bool(reply.problem) == ("truncated" in case["tags"])
    assert not reply.refusal


@cases(lambda case: "error" in case["expect"])
async def test_error(provider, case, split):
    try:
        reply = await queue(provider, case, split).reply(ask())
        outcome = f"problem: {reply.problem}"
        assert not reply.calls
    except ModelError as error:
        outcome = f"{error.reason}: {error}"
    [expected] = [line for line, ids in ERRORS.items() if case["id"][-4:] in ids]
    assert re.match(expected, outcome)
    assert not re.search(r"\n|test-con|\*\*\*", outcome)


def reasoning_in(node):
    """Every piece of reasoning in a request, by the name of its field."""
    if isinstance(node, list):
        return {found for item in node for found in reasoning_in(item)}
    if not isinstance(node, dict):
        return set()
    names = [
        "signature",
        "encrypted_content",
        "thinking",
        "reasoning",
        "reasoning_content",
        "phase",
    ]
    if "reasoning" in str(node.get("type")) or node.get("type") == "redacted_thinking":
        names += ["text", "data"]
    own = {(name, node[name]) for name in names if node.get(name) and isinstance(node[name], str)}
    return own | reasoning_in(list(node.values()))


def added_reasoning(case):
    """The reasoning that the next recorded request of the same exchange sent back."""
    file, _, number = case["source"].rpartition("#")
    for later in CASES:
        same_model = later["request"]["model"] == case["request"]["model"]
        if later["source"] == f"{file}#{int(number) + 1}" and same_model:
            return reasoning_in(later["request"]) - reasoning_in(case["request"])
    return set()


async def sent_back(provider, case):
    model = queue(provider, case)
    reply = await model.reply(ask())
    provider.replies.append("Hi")
    await model.reply(ask(*answered(reply)))
    return provider.requests[-1].body


@cases(lambda case: case["protocol"] != "chat" and "error" not in case["expect"])
async def test_a_reply_goes_back_in_a_form_that_the_sdk_allows(provider, case):
    assert fits(await sent_back(provider, case), PARAMS[case["protocol"]])


@cases(added_reasoning)
async def test_reasoning_goes_back_as_it_was_recorded_to(provider, case):
    ours, theirs = reasoning_in(await sent_back(provider, case)), added_reasoning(case)
    # One recorder sends the same text under two names, of which either will do.
    assert {text for _, text in ours & theirs} == {text for _, text in theirs}
