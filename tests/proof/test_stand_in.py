"""The stand-in provider, when a test makes a mistake or uses a client of its own."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from sureloop import Agent
from sureloop.testing import StandIn


def post(provider, body, headers=None):
    with closing(HTTPConnection(urlsplit(provider.url).netloc, timeout=60)) as connection:
        connection.request("POST", "/v1/messages", body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


async def test_an_assertion_in_a_reply_function_fails_the_run():
    def picky(request):
        raise AssertionError("no tools were sent")

    with StandIn(picky, "The next reply") as provider:
        run = await Agent("a", model=provider.model(), store=":memory:").run("Hi")
    assert (run.status, len(provider.requests)) == ("failed", 1)
    assert "no tools were sent" in run.report()


@pytest.mark.parametrize(("key", "status"), [("right", 200), ("wrong", 401)])
def test_a_key_may_come_in_the_header_that_anthropics_sdk_uses(key, status):
    with StandIn("Hello", key="right") as provider:
        assert post(provider, b"{}", {"x-api-key": key})[0] == status


@pytest.mark.parametrize("body", [b"", b"words", b"[]"])
def test_a_body_that_cannot_be_read_is_refused(body, capfd):
    with StandIn("Hello") as provider:
        status, reply = post(provider, body)
    assert status == 400 and "JSON object" in reply["error"]["message"]
    assert capfd.readouterr().err == ""
