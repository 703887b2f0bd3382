"""The stated limits of size, and text that stores and providers cannot hold."""

import json
from typing import Any

import pytest
from pydantic import BaseModel

from sureloop import Agent, DecisionError, Handoff, NotFound, UnknownRun, UsageError, tool
from sureloop.errors import ModelError
from sureloop.models import Reply, ToolCall
from sureloop.testing import Scripted, StandIn, call, export, replay

MILLION = 1_000_000


@tool(effect="read")
def echo(value: Any) -> Any:
    """Give the value back."""
    return value


def returning(value, effect="read", kind=Any):
    @tool(effect=effect, approval=False)
    def get() -> kind:
        """Get."""
        if isinstance(value, Exception):
            raise value
        return value

    return get


def scripted(store, *replies, tools=(echo,), **parts):
    return Agent("agent", model=Scripted(*replies, "Done"), tools=tools, store=store, **parts)


def nested(depth):
    return "[" * depth + "]" * depth


async def test_a_request_at_the_limit_runs_and_one_past_it_records_nothing(store):
    agent = scripted(store)
    with pytest.raises(UsageError, match="longer than 1,000,000 characters"):
        await agent.run("é" * (MILLION + 1))
    assert await agent.runs() == []
    run = await agent.run("é" * MILLION)
    assert (await agent.get(run.id)).text == "é" * MILLION


def circular():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"metadata": "x" * MILLION}, "longer than 1,000,000"),
        ({"metadata": json.loads(nested(65))}, "nested more than 64"),
        ({"metadata": circular()}, "plain JSON"),
        ({"metadata": object()}, "plain JSON"),
        ({"user": "x" * 201}, "1 to 200"),
        ({"run_id": "x" * 201}, "1 to 200"),
        ({"conversation": ""}, "1 to 200"),
    ],
)
async def test_oversized_options_record_nothing(store, option, words):
    agent = scripted(store)
    with pytest.raises(UsageError, match=words):
        await agent.run("Go", **option)
    assert await agent.runs() == []


@pytest.mark.parametrize(
    ("value", "outcome", "words"),
    [
        (json.dumps("x" * (MILLION - 12)), "ok", "xxx"),
        (json.dumps("x" * (MILLION - 11)), "invalid", "longer than 1,000,000"),
        (json.dumps("x" * 20 * MILLION), "invalid", "longer than 1,000,000"),
        (nested(63), "ok", "[[["),
        (nested(64), "invalid", "nested more than 64"),
        (nested(400_000), "invalid", "nested more than 64"),
        ("9" * 100_000, "invalid", "not valid JSON"),
        ("1e999999999", "invalid", "not a finite number"),
    ],
    ids=lambda value: f"{value[:8]}-{len(value)}",
)
async def test_arguments_are_limited_in_size_and_nesting(store, value, outcome, words):
    agent = scripted(store, ToolCall("echo", f'{{"value":{value}}}'))
    run = await agent.get((await agent.run("Go")).id)
    assert (run.status, run.calls[0].outcome) == ("done", outcome)
    assert words in agent.model.requests[1].messages[-1].results[0].text
    assert len(run.events[2].reply.calls[0].arguments) <= MILLION + 1
    assert len(run.report()) < 5000


@pytest.mark.parametrize(
    "reply", [[call("echo", value=n) for n in range(501)], "x" * (MILLION + 1)], ids=type
)
async def test_an_oversized_reply_is_sent_back(store, reply):
    agent = scripted(store, reply)
    run = await agent.run("Go")
    assert (run.output, run.calls) == ("Done", ())
    assert "Send at most" in agent.model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    "result",
    ["x" * 50_000, "x" * 5 * MILLION, ["x"] * MILLION, NotFound("x" * 5 * MILLION)],
    ids=["long", "huge", "list", "error"],
)
async def test_an_oversized_result_reaches_the_model_shortened_and_marked(store, result):
    agent = scripted(store, call("get"), tools=[returning(result, "write")])
    run = await agent.get((await agent.run("Go")).id)
    shown = agent.model.requests[1].messages[-1].results[0].text
    assert 40_000 < len(shown) < 40_100
    assert "[shortened: 40,000 of " in shown
    assert len(run.calls[0].result) < MILLION + 100
    assert run.calls[0].took_effect != isinstance(result, Exception)


@pytest.mark.parametrize("depth", [300, 100_000])
async def test_a_result_that_is_nested_too_deep_is_bad_output(store, depth):
    result = []
    for _ in range(depth):
        result = [result]
    agent = scripted(store, call("get"), tools=[returning(result, "write")])
    [done] = (await agent.get((await agent.run("Go")).id)).calls
    assert (done.outcome, done.took_effect) == ("bad_output", True)


class Note(BaseModel):
    text: str


def raw(text):
    return ToolCall("echo", f'{{"value": "{text}"}}')


async def _decided(agent, verb, *args, **options):
    run = await agent.run("Go")
    return await getattr(agent, verb)(run.id, run.pending[0].id, *args, by="ann", **options)


def _asking(store, effect, raised):
    return scripted(store, call("get"), tools=[returning(raised, effect)])


def _rejectable(store):
    write = tool(effect="write")(echo.function)
    return scripted(store, call("echo", value=1), tools=[write])


def _described(text):
    def get() -> str:
        return ""

    get.__doc__ = f"Get {text}."
    return tool(effect="read")(get)


# Each gives an agent, and how to take it through a run, with the text in one place.
PLACES = {
    "request": lambda s, t: (scripted(s), lambda a: a.run(t)),
    "metadata": lambda s, t: (scripted(s), lambda a: a.run("Go", metadata={t: [t]})),
    "instructions": lambda s, t: (scripted(s, instructions=t), None),
    "instructions function": lambda s, t: (scripted(s, instructions=lambda ctx: t), None),
    "description": lambda s, t: (scripted(s, tools=[_described(t)]), None),
    "origin": lambda s, t: (scripted(s).using(origin={"file": t}), None),
    "answer": lambda s, t: (scripted(s, t), None),
    "refusal": lambda s, t: (scripted(s, Reply(t, refusal=True)), None),
    "reply": lambda s, t: (scripted(s, Reply("Hi", model=t, native={t: t}, problem=t)), None),
    "model error": lambda s, t: (scripted(s, ModelError(t)), None),
    "tool name": lambda s, t: (scripted(s, ToolCall(t, "{}", t)), None),
    "raw argument": lambda s, t: (scripted(s, raw(t)), None),
    "escaped argument": lambda s, t: (scripted(s, raw(json.dumps(t)[1:-1])), None),
    "escaped field": lambda s, t: (scripted(s, ToolCall("echo", json.dumps({t: 1}))), None),
    "typed answer": lambda s, t: (
        scripted(s, json.dumps({"text": t}), Note(text="Hi"), output=Note),
        None,
    ),
    "result": lambda s, t: (_asking(s, "write", t), None),
    "result in JSON": lambda s, t: (_asking(s, "write", {t: [t]}), None),
    "result in a model": lambda s, t: (_asking(s, "write", Note.model_construct(text=t)), None),
    "tool error": lambda s, t: (_asking(s, "write", NotFound(t)), None),
    "exception": lambda s, t: (_asking(s, "read", ValueError(t)), None),
    "check": lambda s, t: (scripted(s, "No", checks=[lambda _, x: t * (x == "No")]), None),
    "hand-off": lambda s, t: (_asking(s, "read", Handoff(t)), lambda a: _decided(a, "answer", t)),
    "reason": lambda s, t: (_rejectable(s), lambda a: _decided(a, "reject", reason=t)),
    "settled result": lambda s, t: (
        _asking(s, "write", TimeoutError()),
        lambda a: _decided(a, "settle", happened=True, result={t: t}),
    ),
}
AWKWARD = pytest.mark.parametrize("text", ["a\0b", "a\ud800b\udfff"], ids=["NUL", "surrogate"])


@AWKWARD
@pytest.mark.parametrize("place", PLACES)
async def test_awkward_text_neither_crashes_a_run_nor_makes_it_unreadable(
    store, tmp_path, place, text
):
    agent, go = PLACES[place](store, text)
    run = await (go(agent) if go else agent.run("Go"))
    assert run.status == ("failed" if place in ("refusal", "model error") else "done")
    assert "bad_output" not in [each.outcome for each in run.calls]
    [stored] = await agent.runs()
    assert (stored.output, stored.calls) == (run.output, run.calls)
    assert "\0" not in run.report().encode().decode() + repr(run)
    (tmp_path / "run.jsonl").write_text(await export(agent, run.id))
    assert await replay(agent, tmp_path / "run.jsonl")


@AWKWARD
@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
async def test_awkward_text_crosses_each_protocol(store, protocol, text):
    with StandIn(call("get"), "Done") as provider:
        tools = [returning(text), tool(effect="read", name="other")(_described(text).function)]
        agent = scripted(store, tools=tools, instructions=text)
        assert (await agent.using(model=provider.model(protocol)).run(text)).output == "Done"


@AWKWARD
async def test_an_awkward_id_is_refused_or_finds_nothing(store, text):
    agent = _rejectable(store)
    run = await agent.run("Go")
    for option in ("user", "run_id", "conversation"):
        with pytest.raises(UsageError, match="printable"):
            await agent.run("Go", **{option: text})
    with pytest.raises(UsageError, match="printable"):
        await agent.approve(run.id, run.pending[0].id, by=text)
    with pytest.raises(DecisionError):
        await agent.approve(run.id, text, by="ann")
    with pytest.raises(UnknownRun):
        await agent.get(text)
    assert await agent.runs(user=text) == await agent.runs(conversation=text) == []
