"""Images, PDFs and text files, in requests and in results."""

import base64
import json

import pytest
from models.oracle import PARAMS, fits
from models.support import PROTOCOLS, WEATHER

from sureloop.files import File
from sureloop.models import ModelError, Reply, Request, Result, Results, ToolCall, UserMessage
from sureloop.testing.provider import StandIn, error

SCAN = File(b"\x89PNG scan", "image/png", "scan.png")
INVOICE = File(b"%PDF invoice", "application/pdf", "invoice.pdf")
NOTES = File("\ufeffDue: 9 €".encode(), "text/csv", "notes.csv")
CALLS = (ToolCall("weather", id="aaaaaaaaa"), ToolCall("weather", id="bbbbbbbbb"))


def attached(*files):
    return Request(messages=[UserMessage("Read this.", files)], tools=[WEATHER])


def returned(*files):
    results = Results((Result(CALLS[0], "ok", "Found.", files), Result(CALLS[1], "ok", "None.")))
    return Request(messages=[UserMessage("Go."), Reply(calls=CALLS), results], tools=[WEATHER])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("tool_mode", ["native", "json"])
@pytest.mark.parametrize("place", [attached, returned])
async def test_each_kind_is_sent_in_the_protocols_own_form(protocol, tool_mode, place):
    with StandIn("Hi") as provider:
        await provider.model(protocol, tool_mode=tool_mode).reply(place(SCAN, INVOICE, NOTES))
    [got] = provider.requests
    sent = json.dumps(got.body, ensure_ascii=False)
    assert fits(got.body, PARAMS[protocol])
    assert [sent.count(base64.b64encode(f.data).decode()) for f in (SCAN, INVOICE)] == [1, 1]
    assert sent.count("\\nDue: 9 €") == 1 and "notes.csv" in sent and "invoice.pdf" in sent


async def test_json_mode_keeps_the_files_of_a_message_that_it_adds_a_hint_to(monkeypatch):
    from sureloop.models import json_mode

    def prepare(request):
        return "", [*request.messages[:-1], UserMessage("A hint.")], {}

    monkeypatch.setattr(json_mode, "prepare", prepare)
    with StandIn("Hi") as provider:
        await provider.model(tool_mode="json").reply(returned(SCAN))
    assert provider.requests[0].body["messages"][-1]["content"][0]["type"] == "image_url"


async def test_a_file_is_encoded_once(monkeypatch):
    scan, encoded = File(b"a new scan", "image/png"), []
    encode = base64.b64encode
    monkeypatch.setattr(base64, "b64encode", lambda data: encoded.append(data) or encode(data))
    with StandIn(then="Hi") as provider:
        for protocol in PROTOCOLS:
            for request in (attached(scan), returned(scan)) * 2:
                await provider.model(protocol).reply(request)
    assert encoded == [scan.data]


@pytest.mark.parametrize(
    ("name", "kind", "roles"),
    [
        ("gemini", "image_url", ["tool", "user"]),
        ("mistral", "document_url", ["assistant", "user"]),
        ("openrouter", "file", ["tool", "user"]),
    ],
)
async def test_chat_providers_take_a_pdf_differently(name, kind, roles):
    with StandIn("Hi", provider=name) as provider:
        await provider.model(price=(1, 1)).reply(returned(INVOICE))
    messages = provider.requests[0].body["messages"]
    assert [message["role"] for message in messages[-2:]] == roles
    assert messages[-1]["content"][0]["type"] == kind


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (400, "Invalid content type. image_url is only supported by certain models."),
        (400, "messages[0].content must be a string"),
        (400, "unknown variant `image_url`, expected `text`"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_model_that_cannot_read_a_file_says_so(status, said):
    with StandIn(then=error(status, said)) as provider:
        with pytest.raises(ModelError, match=r"cannot read 'scan.png'.*reads images") as raised:
            await provider.model().reply(attached(SCAN, NOTES))
        assert (raised.value.reason, len(provider.requests)) == ("model_error", 1)
        with pytest.raises(ModelError) as raised:
            await provider.model().reply(attached(NOTES))
    assert "cannot read" not in str(raised.value)
