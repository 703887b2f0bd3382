"""Model strings, addresses, keys, proxies and prices. Every request goes to loopback."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from models.support import PROTOCOLS, Listener, ask, play

from sureloop.errors import UsageError
from sureloop.models import (
    Anthropic,
    ChatCompletions,
    Fallback,
    ModelError,
    Price,
    Usage,
    UserMessage,
    from_environment,
    from_string,
    prices,
)
from sureloop.models.providers import DEFAULTS, PROVIDERS
from sureloop.testing.provider import Raw, StandIn, Turn, error

VARIABLES = [name for p in PROVIDERS.values() for name in p.key_variables + p.url_variables]


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    """A stand-in at every provider's address, and no key or proxy."""
    for name in os.environ:
        if name in VARIABLES or name.lower().endswith("_proxy") or "CLOUD_" in name:
            monkeypatch.delenv(name)
    with StandIn(then="Hi") as provider:
        for row in PROVIDERS.values():
            monkeypatch.setenv(row.url_variables[0], provider.url.removesuffix("/v1"))
        yield provider


@pytest.fixture
def keys(monkeypatch):
    for row in PROVIDERS.values():
        monkeypatch.setenv(row.key_variables[0], f"{row.name}-key\r\n")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("openai", "/responses"),
        ("anthropic", "/v1/messages"),
        ("gemini", "/chat/completions"),
        ("azure", "/openai/v1/responses"),
        ("groq", "/openai/v1/chat/completions"),
        ("mistral", "/v1/chat/completions"),
        ("deepseek", "/chat/completions"),
        ("openrouter", "/chat/completions"),
        ("ollama", "/v1/chat/completions"),
        ("braintrust", "/chat/completions"),
    ],
)
async def test_each_provider_gets_its_own_key_alone(provider, keys, name, path):
    model = from_string(f"{name}:org/small:7b")
    assert (await model.reply(ask())).model == model.name == f"{name}:org/small:7b"
    [got] = provider.requests
    assert (got.path, got.body["model"]) == (path, "org/small:7b")
    sent = {header: value for header, value in got.headers.items() if "-key" in value}
    usual = {"authorization": f"Bearer {name}-key"}
    assert sent == ({"api-key": "azure-key"} if name == "azure" else usual)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("named", [None, "openai"])
async def test_another_address_gets_no_key_from_the_environment(provider, keys, protocol, named):
    await provider.model(protocol, provider=named).reply(ask())
    assert "-key" not in str(provider.requests[0].headers)


@pytest.mark.parametrize("status", [301, 307, 308])
async def test_a_redirect_is_not_followed(provider, status):
    moved = Raw("", status, headers={"Location": f"{provider.url}/chat/completions"})
    with pytest.raises(ModelError, match="redirect"):
        await play("chat", moved, api_key="secret")
    assert not provider.requests


async def test_cookies_are_not_kept(provider):
    provider.replies.append(Raw("", 500, headers={"Set-Cookie": "who=ann", "Retry-After": "0"}))
    await provider.model(base_url=provider.url.replace("127.0.0.1", "localhost")).reply(ask())
    assert "cookie" not in provider.requests[1].headers


async def test_a_missing_or_wrong_key_can_be_corrected_without_a_restart(monkeypatch):
    with StandIn("Hi", key="right") as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        model = from_string("openai:small")
        for key, cause in [("", "no API key"), ("a\nb", "not one word"), ("wrong", "refused")]:
            monkeypatch.setenv("OPENAI_API_KEY", key)
            with pytest.raises(ModelError, match=f"{cause}.*Set OPENAI_API_KEY"):
                await model.reply(ask())
        monkeypatch.setenv("OPENAI_API_KEY", "right")
        assert (await model.reply(ask())).text == "Hi"


async def test_a_key_function_is_called_for_each_attempt(provider):
    tokens = (f"token{n}" for n in itertools.count())

    async def fresh():
        return next(tokens)

    provider.replies.append(error(500))
    await from_string("azure:small", api_key=fresh).reply(ask())
    await provider.model(api_key=lambda: next(tokens)).reply(ask())
    sent = [got.headers["authorization"] for got in provider.requests]
    assert sent == ["Bearer token0", "Bearer token1", "Bearer token2"]


async def test_a_proxy_is_used_except_for_loopback(provider, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", provider.url.removesuffix("/v1"))
    await ChatCompletions("small", "http://model.invalid/v1?api-version=1").reply(ask())
    await play("chat", "Direct")
    [got] = provider.requests
    assert got.path == "http://model.invalid/v1/chat/completions?api-version=1"


@pytest.mark.parametrize("form", ["127.0.0.1:{}", ":{}", "http://127.0.0.1:{}/", "localhost:{}/v1"])
async def test_ollama_host(provider, monkeypatch, form):
    monkeypatch.setenv("OLLAMA_HOST", form.format(provider.url.split(":")[2].removesuffix("/v1")))
    await from_string("ollama:small").reply(ask())
    assert provider.requests[0].path == "/v1/chat/completions"


@pytest.mark.parametrize("address", ["127.0.0.1:port", "ftp://127.0.0.1", "http://a:pw9@127.0.0.1"])
async def test_a_bad_address_names_its_variable(monkeypatch, address):
    monkeypatch.setenv("OLLAMA_HOST", address)
    with pytest.raises(ModelError, match="OLLAMA_HOST") as raised:
        await from_string("ollama:small").reply(ask())
    assert "pw9" not in str(raised.value)


def test_the_default_follows_the_keys(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " ")
    assert from_environment() is None
    for name in ("braintrust", "anthropic", "openai"):
        monkeypatch.setenv(f"{name.upper()}_API_KEY", "key")
        assert from_environment().startswith(f"{name}:")
    assert all(from_string(spec).priced for spec in DEFAULTS)


def test_the_example_file_names_every_provider_and_sets_nothing():
    from dotenv import dotenv_values

    example = Path(__file__).parents[2] / ".env.example"
    assert all(row.key_variables[0] in example.read_text() for row in PROVIDERS.values())
    assert not any(dotenv_values(example).values())


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_string("gpt-5"),
        lambda: from_string("opnai:gpt-5"),
        lambda: from_string("openai:"),
        lambda: ChatCompletions("m", "localhost:8000"),
        lambda: ChatCompletions("m", "http://ann:pw@localhost"),
        lambda: ChatCompletions("m", tool_mode="xml"),
        lambda: ChatCompletions("m", timeout=0),
        lambda: ChatCompletions("m", price=3),
        lambda: ChatCompletions("m", price=(-1, 2)),
        lambda: ChatCompletions("m", api_key=b"key"),
        lambda: ChatCompletions("m", headers={"X-Team": "a\nb"}),
        lambda: ChatCompletions("m", settings={"seed": object()}),
        lambda: Anthropic("m", settings={"tools": []}),
        lambda: Fallback(),
        lambda: Fallback(["ollama:a", "ollama:b"]),
    ],
)
def test_mistakes_are_usage_errors(make):
    with pytest.raises(UsageError):
        make()


async def test_requests_do_not_queue_for_a_connection():
    together = threading.Barrier(150, timeout=60)
    with StandIn(then=lambda _: f"{together.wait()}") as provider:
        model = provider.model(retries=0)
        replies = await asyncio.gather(*(model.reply(ask()) for _ in range(150)))
    assert len({reply.text for reply in replies}) == 150


def test_a_model_loads_little_survives_a_fork_and_needs_no_closing(provider):
    script = """
import asyncio, os, sys, warnings
warnings.filterwarnings("ignore", ".*multi-threaded")  # Python's own, on any fork.
from sureloop.concurrency import run_sync
from sureloop.models import Request
from sureloop.models import UserMessage
from sureloop.models import from_string
model, request = from_string("ollama:small"), Request(messages=[UserMessage("Hi")])
assert "aiohttp" not in sys.modules
asyncio.run(model.reply(request))
run_sync(model.reply(request))
child = os.fork()
run_sync(model.reply(request))
if child:
    assert os.wait()[1] == 0
    run_sync(model.reply(request))
assert not model.priced and "genai_prices" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr, len(provider.requests)) == (0, "", 5)


def test_requests_queue_rather_than_use_up_the_open_files_and_queueing_is_no_silence():
    script = """
import asyncio, resource, sys
from sureloop.models import ChatCompletions
from sureloop.models import Request
from sureloop.models import Timeout
from sureloop.models import UserMessage
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
model = ChatCompletions("m", sys.argv[1], retries=0, timeout=Timeout(read=3))
async def main():
    await asyncio.gather(*(model.reply(Request(messages=[UserMessage("Hi")])) for _ in range(200)))
asyncio.run(main())
"""
    with StandIn(then=Turn("Hi", delay=0.4)) as provider:
        subprocess.run([sys.executable, "-c", script, provider.url], check=True)
    assert len(provider.requests) == 200


async def test_a_price_from_the_user():
    turn = Turn("Hi", usage=Usage(1000, 100, None, 600, 300))
    assert (await play("chat", turn, price=(2, 10))).usage.cost_usd == pytest.approx(0.003)
    cached = await play("anthropic", turn, price=Price(2, 10, cache_read=0, cache_write=4))
    assert cached.usage.cost_usd == pytest.approx(0.0024)


async def test_a_price_from_the_table(keys):
    import genai_prices

    used = genai_prices.Usage(input_tokens=10, output_tokens=5)
    cost = float(genai_prices.calc_price(used, "gpt-5", provider_id="openai").total_price)
    for spec in ("openai:gpt-5", "braintrust:gpt-5"):
        assert (await from_string(spec).reply(ask())).usage.cost_usd == pytest.approx(cost)
    assert (await from_string("openai:unheard-of").reply(ask())).usage.cost_usd is None
    assert not Fallback("openai:gpt-5", "openai:unheard-of").priced
    assert ChatCompletions("grok-4", "https://api.x.ai/v1").priced


@pytest.mark.parametrize("tokens", [1000, 400_000])
def test_our_sums_agree_with_the_whole_table(tokens):
    import genai_prices
    from genai_prices.data import providers

    usage = Usage(tokens, 70, None, 300, 200)
    theirs = genai_prices.Usage(
        input_tokens=tokens,
        output_tokens=70,
        cache_read_tokens=300,
        cache_write_tokens=200,
        cache_write_1h_tokens=50,
    )
    compared = 0
    for provider in providers:
        for model in provider.models:
            if listing := prices.listed(model.id, provider.id, None):
                expected = genai_prices.calc_price(theirs, model.id, provider_id=provider.id)
                assert listing.cost(usage, 50) == pytest.approx(float(expected.total_price)), (
                    model.id
                )
                compared += 1
    assert compared > 500


@pytest.mark.parametrize(
    ("reported", "cost"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
    ],
)
async def test_the_cost_that_a_gateway_reports_is_counted(provider, keys, reported, cost):
    body = {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 1} | reported}
    provider.replies.extend([Raw(json.dumps(body))] * 2)
    model = from_string("openrouter:unheard-of")
    assert model.priced and (await model.reply(ask())).usage.cost_usd == cost
    assert (await provider.model(price=(1e6, 0)).reply(ask())).usage.cost_usd == 1
    with pytest.raises(ModelError, match="no usage"):
        await model.reply(ask(metered=True))


async def test_cache_writes_for_an_hour_cost_more(provider, keys):
    usage = {"cache_creation_input_tokens": 3_000, "cache_creation": {}}
    usage["cache_creation"]["ephemeral_1h_input_tokens"] = 1_000
    provider.replies.extend([Raw(json.dumps({"content": [], "usage": usage}))] * 2)
    listed = await from_string("anthropic:claude-haiku-4-5").reply(ask())
    own = await provider.model("anthropic", price=Price(1, 5, 0.1, 1.25)).reply(ask())
    assert listed.usage.cost_usd == own.usage.cost_usd == pytest.approx(0.0045)


async def test_claude_is_cached_through_openrouter(provider, keys):
    for name in ("anthropic/claude-haiku-4.5", "openai/gpt-6-luna"):
        await from_string(f"openrouter:{name}").reply(ask())
    assert ["cache_control" in got.body for got in provider.requests] == [True, False]


@pytest.mark.parametrize(
    ("protocol", "said", "field", "value"),
    [
        ("anthropic", "cache_control: Extra inputs are not permitted", "cache_control", None),
        ("chat", 'Unknown name "stream_options"', "stream_options", None),
        (
            "chat",
            "Function tools with reasoning_effort are not supported",
            "reasoning_effort",
            "none",
        ),
    ],
)
async def test_a_default_that_the_server_refuses_is_changed(provider, protocol, said, field, value):
    provider.replies.extend([error(400, said), "Hi", error(400, said)])
    model = provider.model(protocol, retries=0, settings={"stream": True})
    assert (await model.reply(ask())).text == "Hi"
    assert provider.requests[1].body.get(field) == value
    with pytest.raises(ModelError, match="refused"):
        await model.reply(ask())


def test_the_context_window(keys):
    assert from_string("anthropic:claude-haiku-4-5", price=(1, 1)).context_tokens == 200_000
    assert from_string("openai:unheard-of").context_tokens is None
    small = from_string("openai:gpt-6-luna", context_tokens=9000)
    assert Fallback("openai:unheard-of", "anthropic:claude-haiku-4-5", small).context_tokens == 9000
    assert Fallback(small, context_tokens=5000).context_tokens == 5000
    with pytest.raises(UsageError, match="context_tokens"):
        from_string("openai:m", context_tokens="8k")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_stand_ins_window(protocol):
    with StandIn(then="Hi", context_tokens=1000) as provider:
        model = provider.model(protocol)
        reply = await model.reply(ask(UserMessage("word " * 400)))
        with pytest.raises(ModelError) as raised:
            await model.reply(ask(UserMessage("word " * 800)))
    assert 500 < reply.usage.input_tokens < 650 and model.context_tokens == 1000
    assert (raised.value.reason, len(provider.refused)) == ("context_overflow", 1)


PLACE = "/v1/projects/acme/locations/global"
CLAUDE = f"{PLACE}/publishers/anthropic/models/claude-haiku-4-5@20251001"


@pytest.mark.parametrize(
    ("spec", "streamed", "path", "named"),
    [
        ("bedrock:anthropic.claude-haiku-4-5", 0, "/anthropic/v1/messages", "anthropic.claude"),
        ("bedrock:openai.gpt-5.4", 0, "/openai/v1/responses", "openai.gpt-5.4"),
        ("bedrock:openai.gpt-oss-20b", 1, "/v1/responses", "openai.gpt-oss-20b"),
        ("bedrock:qwen.qwen3-32b", 0, "/v1/chat/completions", "qwen.qwen3-32b"),
        ("vertex:gemini-2.5-pro", 1, f"{PLACE}/endpoints/openapi/chat/completions", "google/gem"),
        ("vertex:claude-haiku-4-5@20251001", 0, f"{CLAUDE}:rawPredict", None),
        ("vertex:claude-haiku-4-5@20251001", 1, f"{CLAUDE}:streamRawPredict", None),
    ],
)
async def test_the_clouds(provider, keys, monkeypatch, spec, streamed, path, named):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "acme")
    reply = await from_string(spec).reply(ask(stream=Listener() if streamed else None))
    [got] = provider.requests
    assert (reply.text, got.path) == ("Hi", path)
    assert got.headers["authorization"] == f"Bearer {spec.partition(':')[0]}-key"
    if named:
        assert got.body["model"].startswith(named)
    else:
        assert "model" not in got.body and got.body["anthropic_version"]
    assert reply.usage.cost_usd or "bedrock" in spec


@pytest.mark.parametrize(
    ("name", "variable", "place", "host"),
    [
        ("bedrock", "AWS_REGION", "eu-west-1", "bedrock-mantle.eu-west-1.api.aws"),
        ("vertex", "GOOGLE_CLOUD_LOCATION", "global", "aiplatform.googleapis.com"),
        ("vertex", "GOOGLE_CLOUD_LOCATION", "eu", "aiplatform.eu.rep.googleapis.com"),
        ("vertex", "GOOGLE_CLOUD_LOCATION", "us-east5", "us-east5-aiplatform.googleapis.com"),
    ],
)
def test_a_clouds_address_follows_its_region(monkeypatch, name, variable, place, host):
    row = PROVIDERS[name]  # No request is made to these addresses.
    monkeypatch.delenv(row.url_variables[0])
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "acme")
    monkeypatch.setenv(variable, place)
    assert row.base_url("m").startswith(f"https://{host}/")
    monkeypatch.setenv(variable, "elsewhere.invalid/")
    with pytest.raises(ModelError, match=variable):
        row.base_url("m")


def test_the_manual_names_everything_public():
    import sureloop.models

    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert [name for name in sureloop.models.__all__ if f"`{name}" not in manual] == []
