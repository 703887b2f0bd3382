"""Retries, timeouts and error lines, on synthetic failures."""

import asyncio
import contextlib
import itertools
import json
import logging
import socket
import time
from email.utils import formatdate

import pytest
from models.support import PROTOCOLS, Listener, ask, play, sse

from sureloop import Agent, Limits, UsageError
from sureloop.models import (
    ChatCompletions,
    Fallback,
    ModelError,
    Planner,
    Timeout,
    Usage,
    hosted,
    transport,
)
from sureloop.testing.provider import Raw, StandIn, Turn, error

KEY = "sk-proj-Zq81mVt0PxLr47uWbN3e"
PAGE = "<!DOCTYPE html>\n<html><body>Bad gateway</body></html>"


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(hosted, "FIRST_BACKOFF_SECONDS", 0.001)


async def failure(protocol, reply, request=None, **options):
    with StandIn(then=reply) as provider, pytest.raises(ModelError) as raised:
        await provider.model(protocol, **options).reply(request or ask())
    return raised.value, len(provider.requests)


@pytest.mark.parametrize("status", [408, 409, 429, 500, 502, 503, 529])
async def test_temporary_failures_are_retried(status):
    assert (await play("chat", error(status), error(status, retry_after=None), "Hi")).text == "Hi"


SPEND = {"error": {"details": {"error_code": "enforced_spend_limit_reached"}, "message": "Limit"}}
FAILURES = [
    (error(500, "Oops"), "model_unavailable", 4, "Oops.*Try again later"),
    (Raw(PAGE, 502, "text/html"), "model_unavailable", 4, "HTTP 502, an HTML page"),
    (Raw(PAGE, 200, "text/html"), "model_error", 1, "an HTML page.*Check the base URL"),
    (Raw(PAGE, 404, "text/html"), "model_error", 1, "an HTML page.*Check the base URL"),
    (error(401), "model_error", 1, "refused the API key.*api_key="),
    (error(403, "Not in your region"), "model_error", 1, "Not in your region"),
    (error(404, "no model x"), "model_error", 1, "no such model.*Check the model's name"),
    (error(402), "model_error", 1, "out of credit.*Add credit"),
    (error(429, code="insufficient_quota"), "model_error", 1, "out of credit"),
    (error(429, code="project_spend_limit_exceeded"), "model_error", 1, "out of credit"),
    (Raw(json.dumps(SPEND), 429), "model_error", 1, "out of credit"),
    (error(413), "context_overflow", 1, "too long"),
    (error(429, retry_after=3600), "model_unavailable", 1, "Try again later"),
    (Raw("", 500, headers={"x-should-retry": "false"}), "model_unavailable", 1, "HTTP 500"),
    (Raw("", 400, headers={"x-should-retry": "true"}), "model_unavailable", 4, "HTTP 400"),
    (Raw('{"detail": [{"msg": "extra"}]}', 422), "model_error", 1, "extra"),
    (Raw('[{"error": {"message": "API key not valid."}}]', 400), "model_error", 1, "API key"),
    (error(400, "a\n\x1b[2Jb" + " long" * 9000), "model_error", 1, r"a \\x1b"),
]


@pytest.mark.parametrize(
    ("reply", "reason", "attempts", "line"), FAILURES, ids=[f[3] for f in FAILURES]
)
async def test_each_failure_gives_one_line(reply, reason, attempts, line):
    with StandIn(then=reply) as provider, pytest.raises(ModelError, match=line) as raised:
        await provider.model(api_key=KEY).reply(ask())
    assert (raised.value.reason, len(provider.requests)) == (reason, attempts)
    assert str(raised.value).isprintable() and len(str(raised.value)) < 600


@pytest.mark.parametrize("status", [400, 401, 403, 500])
@pytest.mark.parametrize(
    "echo", [KEY, f"'{KEY[:12]}...'", "sk-p****bN3e", "sk-...bN3e", f"x={KEY}&y"]
)
async def test_no_part_of_the_key_is_repeated(status, echo, caplog):
    caplog.set_level(logging.DEBUG)
    raised, _ = await failure("chat", error(status, f"Bad: {echo}"), api_key=KEY)
    told = str(raised) + caplog.text
    assert not any(KEY[at : at + 4] in told for at in range(len(KEY) - 3))
    assert raised.__suppress_context__


async def test_a_key_in_the_address_is_not_repeated():
    with StandIn(then=lambda got: error(400, f"Invalid URL: {got.path}")) as provider:
        model = provider.model(base_url=f"{provider.url}?key={KEY}")
        with pytest.raises(ModelError, match="Invalid URL") as raised:
            await model.reply(ask())
    assert KEY[-8:] not in str(raised.value)


async def test_a_server_that_is_down():
    with StandIn() as provider:
        model = provider.model()
    with pytest.raises(ModelError, match=r"cannot reach http://127.*connection refused") as raised:
        await model.reply(ask())
    assert raised.value.reason == "model_unavailable"


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
async def test_retry_after_is_obeyed_within_the_deadline(form):
    def busy(seconds):
        headers = {
            "seconds": {"Retry-After": str(seconds)},
            "milliseconds": {"retry-after-ms": str(seconds * 1000), "Retry-After": "9999"},
            "date": {"Retry-After": formatdate(time.time() + seconds + 1, usegmt=True)},
        }
        return Raw("", 429, headers=headers[form])

    start = time.monotonic()
    assert (await play("chat", busy(0.1), "Hi")).text == "Hi"
    assert time.monotonic() - start >= 0.1

    raised, attempts = await failure("chat", busy(100), ask(deadline=time.monotonic() + 50))
    assert (raised.reason, attempts) == ("model_unavailable", 1)


@pytest.mark.parametrize(
    ("timeout", "delay", "line"),
    [(Timeout(read=0.05), 60, "silent for 0.05 s"), (0.2, 0.02, "no whole reply in 0.2 s")],
)
async def test_timeouts(timeout, delay, line):
    slow = Turn("word " * 5000, delay=delay)
    raised, _ = await failure("chat", slow, ask(stream=Listener()), timeout=timeout, retries=0)
    assert raised.reason == "model_unavailable" and line in str(raised)


async def test_the_connect_timeout():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        url = f"https://127.0.0.1:{server.getsockname()[1]}"  # Its handshake is never answered.
        with pytest.raises(ModelError, match=r"no connection in 0\.05 s"):
            await ChatCompletions("m", url, timeout=Timeout(connect=0.05), retries=0).reply(ask())


async def test_a_failed_handshake_is_not_retried():
    async def plain_http(reader, writer):
        await reader.read(10_000)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(plain_http, "127.0.0.1") as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(ModelError, match="TLS failed") as raised:
            await ChatCompletions("m", url).reply(ask())
    assert raised.value.reason == "model_error"


async def test_a_server_that_hangs_up_during_the_handshake():
    async def hang_up(reader, writer):
        await reader.read(10_000)
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1") as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(ModelError, match=r"cannot reach .* \(the connection failed\)"):
            await ChatCompletions("m", url, retries=0).reply(ask())


async def test_a_timeout_that_a_planner_raises_is_not_taken_for_its_own_time_limit():
    def decide(request):
        raise TimeoutError

    run = await Agent("a", model=Planner(decide)).run("Hi")
    assert run.reason == "model_error" and "raised TimeoutError" in run.detail


def test_a_planners_timeout_is_checked_when_it_is_made():
    with pytest.raises(UsageError, match="number of seconds"):
        Planner(print, timeout="30")


async def test_an_endless_response_is_refused(monkeypatch):
    monkeypatch.setattr(transport, "MAX_JSON_BYTES", 2**20)
    raised, _ = await failure("chat", Raw([b" " * 2**16] * 100))
    assert "over 1 MB" in str(raised)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_broken_stream_is_withdrawn_and_retried(protocol):
    listener = Listener()
    reply = await play(
        protocol, Turn("It is rain", broken=True, delay=0.01), "Sun", stream=listener
    )
    assert (reply.text, listener.text) == ("Sun", "Sun")
    assert len(listener.discarded) == 1 and "It is rain".startswith(listener.discarded[0])


async def test_tokens_of_a_broken_attempt_count():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 7}}}
    reply = await play("anthropic", sse(start), "Sun", price=(1e6, 0))
    assert reply.usage == Usage(17, 5, 17)


CALL = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
ITEM = {"type": "function_call", "name": "weather", "arguments": "{}"}
BREAKS = [
    ("chat", sse({"choices": [{"delta": {"tool_calls": [CALL]}}]})),
    ("chat", sse({"choices": [{"delta": {}, "finish_reason": "error"}]}, "[DONE]")),
    ("chat", sse({"error": {"code": 502, "message": "Upstream"}}, "[DONE]")),
    ("chat", sse('{"choices": [{"del')),
    ("chat", Turn("Rain", broken=True)),
    ("responses", sse({"type": "response.output_item.done", "item": ITEM}, "[DONE]")),
    ("responses", sse({"type": "error", "code": "server_error", "message": "Oops"})),
    (
        "responses",
        sse({"type": "response.failed", "response": {"error": {"code": "server_error"}}}),
    ),
    ("responses", Raw('{"status": "failed", "output": []}')),
    ("anthropic", sse({"type": "error", "error": {"type": "overloaded_error"}})),
    ("anthropic", sse({"type": "message_delta", "delta": {"stop_reason": "tool_use"}})),
]


@pytest.mark.parametrize(("protocol", "broken"), BREAKS)
async def test_a_failure_inside_http_200_is_retried(protocol, broken):
    reply = await play(protocol, broken, "Sun")
    assert (reply.text, reply.calls) == ("Sun", ())


@pytest.mark.parametrize(
    ("protocol", "event", "reason"),
    [
        ("responses", {"type": "error", "code": "insufficient_quota"}, "model_error"),
        ("responses", {"type": "error", "code": "context_length_exceeded"}, "context_overflow"),
        ("anthropic", {"type": "error", "error": {"type": "invalid_request_error"}}, "model_error"),
    ],
)
async def test_a_lasting_failure_inside_a_stream_is_not_retried(protocol, event, reason):
    raised, attempts = await failure(protocol, sse(event))
    assert (raised.reason, attempts) == (reason, 1)


@pytest.mark.parametrize(("cooldown", "second"), [(30, "local:b"), (0, "local:a")])
async def test_fallback_rests_a_model_that_was_unavailable(cooldown, second):
    with StandIn(error(503, retry_after=100), "A") as a, StandIn(then="B") as b:
        model = Fallback(a.model(name="a"), b.model("anthropic", name="b"), cooldown=cooldown)
        assert [(await model.reply(ask())).model for _ in range(2)] == ["local:b", second]


async def test_fallback_withdraws_the_text_of_a_model_that_gave_up():
    class Flaky:
        def reply(self, request):
            request.stream.write("Ra")
            raise ModelError("Down.", "model_unavailable")

    listener = Listener()
    reply = await Fallback(Flaky(), Planner(lambda _: "Sun")).reply(ask(stream=listener))
    assert (reply.text, listener.discarded) == ("Sun", ["Ra"])


async def test_fallback_hides_no_mistake_and_names_every_failure():
    with StandIn(error(401), then=error(500)) as a, StandIn(then=error(529)) as b:
        model = Fallback(a.model(), b.model())
        with pytest.raises(ModelError, match="API key"):
            await model.reply(ask())
        assert not b.requests
        with pytest.raises(ModelError, match=r"HTTP 500.*HTTP 529") as raised:
            await model.reply(ask())
    assert raised.value.reason == "model_unavailable"


async def test_a_key_function_that_ignores_its_cancellation_holds_up_no_deadline():
    release = asyncio.Event()

    async def key():
        with contextlib.suppress(asyncio.CancelledError):
            await release.wait()
        await release.wait()
        return "key"

    with StandIn("Hi") as provider:
        agent = Agent("a", model=provider.model(api_key=key), limits=Limits(seconds=0.1))
        assert (await agent.run("go")).reason == "seconds"
        release.set()


async def test_a_whole_reply_is_kept_though_its_stream_stays_open(monkeypatch):
    monkeypatch.setattr(transport, "LINGER_SECONDS", 1)

    async def serve(reader, writer):
        await reader.readuntil(b"]}")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        writer.writelines(sse({"choices": [{"delta": {"content": "Hi"}}]}, "[DONE]").body)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        model = ChatCompletions("m", url, timeout=Timeout(read=0.5), retries=0)
        assert (await model.reply(ask(tools=[]))).text == "Hi"


def body_of(status, **fields):
    return Raw(json.dumps({"error": fields}), status)


def gemini_quota(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "0.02s"}]
    return body_of(429, message="You exceeded your current quota.", details=details)


def through_openrouter(status, message):
    raw = json.dumps({"error": {"message": message}})
    return body_of(status, message="Provider returned error", metadata={"raw": raw})


PER_MINUTE = "Request too large on tokens per minute (TPM), please reduce your message size"


@pytest.mark.parametrize(
    ("reply", "reason", "attempts", "line"),
    [
        (error(413, PER_MINUTE, "rate_limit_exceeded"), "model_unavailable", 4, "per minute"),
        (error(498, "Flex tier is full"), "model_unavailable", 4, "HTTP 498"),
        (error(400, "Please reduce the length of the messages."), "context_overflow", 1, "long"),
        (gemini_quota("GenerateRequestsPerDayPerModel"), "model_unavailable", 1, "daily limit"),
        (through_openrouter(400, "prompt is too long"), "context_overflow", 1, "prompt is too"),
        (through_openrouter(400, "Bad seed"), "model_error", 1, "error: Bad seed"),
    ],
)
async def test_errors_that_look_like_others(reply, reason, attempts, line):
    raised, made = await failure("chat", reply)
    assert (raised.reason, made) == (reason, attempts) and line in str(raised)


@pytest.mark.parametrize("code", ["output_parse_failed", "json_validate_failed"])
async def test_a_reply_that_the_provider_could_not_parse_is_sent_back(code):
    assert "refused your reply" in (await play("chat", error(400, "Parsing failed.", code))).problem


async def test_each_retry_and_fallback_is_reported_with_its_cause_and_wait():
    told = []

    async def on_retry(cause, delay):
        told.append((cause, delay))

    in_words = error(429, f"{KEY}: try again in 30ms", retry_after=None)
    with StandIn(gemini_quota("PerMinute"), in_words, then=error(503)) as a, StandIn("Hi") as b:
        model = Fallback(a.model(name="a", api_key=KEY, retries=2), b.model())
        assert (await model.reply(ask(on_retry=on_retry))).text == "Hi"
    assert told == [
        ("HTTP 429: You exceeded your current quota", 0.02),
        ("HTTP 429: [key] try again in 30ms", 0.03),
        ("local:a is unavailable", 0),
    ]


def test_a_long_timeout_is_not_ended_by_the_default_of_another_part():
    assert Timeout() == Timeout(10, 300, 600)
    assert ChatCompletions("m", timeout=1800)._timeout == Timeout(10, 1800, 1800)
    assert Timeout(read=1800).total == Timeout(total=1800).read == 1800


DELTAS = {
    "chat": lambda field, text: {"choices": [{"delta": {field or "content": text}}]},
    "responses": lambda field, text: {"type": f"response.{field}.delta", "delta": text},
    "anthropic": lambda field, text: {
        "type": "content_block_delta",
        "index": 0,
        "delta": {
            "type": "thinking_delta" if field else "text_delta",
            "thinking": text,
            "text": text,
        },
    },
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("field", "text", "line"),
    [("", " \n", "10,000 blank characters"), ("reasoning", "Hm. " * 250, "2,000,000 characters")],
    ids=["whitespace", "reasoning"],
)
async def test_an_endless_stream_is_refused(protocol, field, text, line):
    [event] = sse(DELTAS[protocol](field, text)).body
    endless = Raw(itertools.repeat(event * 50), content_type="text/event-stream")
    raised, attempts = await failure(protocol, endless)
    assert (raised.reason, attempts) == ("model_error", 1) and line in str(raised)


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
@pytest.mark.parametrize("filler", [b" ", b"{},"])
async def test_an_endless_body_is_refused(content_type, filler):
    endless = Raw(itertools.repeat(filler * 2**16), content_type=content_type)
    assert "over 8 MB" in str((await failure("chat", endless))[0])


async def test_a_small_body_that_would_fill_memory_is_refused():
    raised, _ = await failure("chat", Raw(b'{"choices": [%b{}]}' % (b"{}," * 2**21)))
    assert "500,000 objects" in str(raised)
