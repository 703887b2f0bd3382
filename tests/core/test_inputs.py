"""Files, imported histories, and histories that outgrow the context window."""

import base64
from itertools import pairwise

import pytest
from core.kit import Shop, assert_valid, outcomes
from openai.types.chat import ChatCompletionMessage

from sureloop import Agent, File, Limits, UsageError, tool
from sureloop.models import ModelError, Reply, Results, Usage, UserMessage
from sureloop.testing import call, export, replay

PNG = File(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "image/png", "scan.png")


async def test_files_reach_the_model_from_any_process_and_stay_out_of_the_events(store, tmp_path):
    @tool(effect="read")
    def scan() -> File:
        return PNG

    (tmp_path / "note.txt").write_bytes(b"\xef\xbb\xbfPay I-7")
    shop = Shop(store)
    agent = shop.agent(
        call("scan"), call("refund", order="A"), "end", "Yes.", tools=[scan, *shop.tools]
    )
    run = await agent.run("go", files=[tmp_path / "note.txt", PNG], conversation="c")
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    await agent.run("Sure?", conversation="c", files=[PNG])
    request, _, results, *_ = agent.model.requests[-1].messages
    assert (request.files[0].text, request.files[1], results.results[0].files) == (
        "Pay I-7",
        PNG,
        (PNG,),
    )
    assert "Pay I-7" not in str([event.to_dict() for event in run.events])
    (tmp_path / "run.jsonl").write_text(exported := await export(agent, run.id))
    assert exported.count(base64.b64encode(PNG.data).decode()) == 1
    assert await replay(agent, tmp_path / "run.jsonl")
    await agent.delete(run.id)
    assert [bool(await agent.store.file(file.digest)) for file in run.files] == [False, True]


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("a.xlsx", b"PK\x03\xff", "UTF-8|do not read"),
        ("a.mp3", b"x", "do not read"),
        ("a.pdf", None, "Cannot read"),
    ],
)
async def test_an_unusable_file_is_named(tmp_path, name, data, why):
    if data:
        (tmp_path / name).write_bytes(data)
    agent = Shop().agent()
    with pytest.raises(UsageError, match=why):
        await agent.run("go", files=[tmp_path / name])
    with pytest.raises(UsageError, match="fetches no URL"):
        await agent.run("go", files=["https://example.com/a.pdf"])
    assert await agent.runs() == []


def tool_call(id, order):
    function = {"name": "refund", "arguments": f'{{"order": "{order}"}}'}
    return {"id": id, "type": "function", "function": function}


IMAGE = {"url": f"data:image/png;base64,{base64.b64encode(PNG.data).decode()}"}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "Welcome."},
    {
        "role": "user",
        "content": [{"type": "text", "text": "Refund"}, {"type": "image_url", "image_url": IMAGE}],
    },
    ChatCompletionMessage(role="assistant", tool_calls=[tool_call("0", "A"), tool_call("1", "B")]),
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "second"}]},
    {"role": "tool", "tool_call_id": "0", "content": "first"},
    ChatCompletionMessage(role="assistant", tool_calls=[tool_call("0", "C")]).model_dump(),
]


async def test_an_imported_history_is_sent_and_never_run(store):
    shop = Shop(store, approval=False)
    agent = shop.agent("Yes.")
    for _ in range(2):
        await agent.import_history("c", HISTORY, user="ann")
    await agent.run("Done?", conversation="c", user="ann")
    assert_valid(messages := agent.model.requests[0].messages)
    results = [r.text for m in messages if isinstance(m, Results) for r in m.results]
    assert (results[:2], results[2][:8], shop.ledger) == (["first", "second"], "unknown:", [])
    assert (messages[2].text, messages[2].files[0].data) == ("Refund", PNG.data)
    assert (await agent.calls(), len(await agent.runs()), await agent.due()) == ([], 2, [])
    with pytest.raises(UsageError, match="has begun"):
        await agent.import_history("c", HISTORY[:3], user="ann")


@pytest.mark.parametrize(
    "bad", [{"content": "x"}, {"role": "tool", "tool_call_id": "9", "content": "x"}, "hi"]
)
async def test_a_bad_imported_message_is_named(bad):
    with pytest.raises(UsageError, match="Message 2"):
        await Shop().agent().import_history("c", [HISTORY[0], bad])


class Windowed:
    """Counts four characters to a token, refuses what does not fit, and makes `steps` calls."""

    context_tokens = 3000

    def __init__(self, steps):
        self.steps, self.requests, self.summaries, self.refused = steps, [], 0, 0

    async def reply(self, request):
        assert_valid(request.messages)
        texts = [
            r.text + r.call.arguments for m in request.messages for r in getattr(m, "results", ())
        ]
        tokens = sum(map(len, texts + [getattr(m, "text", "") for m in request.messages])) // 4
        if tokens > self.context_tokens:
            self.refused += 1
            raise ModelError("Too long.", "context_overflow")
        usage = Usage(tokens + 200, 10)
        if "Write a summary" in getattr(request.messages[-1], "text", ""):
            self.summaries += 1
            return Reply(f"Summary {self.summaries}.", usage=usage)
        self.requests.append(request)
        n = len(request.calls)
        if n >= self.steps:
            return Reply("y" * 300, usage=usage)
        step = call("refund", order=f"{request.text}/{n}") if n % 10 == 0 else call("page", n=n)
        return Reply(calls=(step,), usage=usage)


@tool(effect="read")
async def page(n: int) -> str:
    return f"{n} " + "x" * 600


def long_runner(store, steps, **options):
    tools = [page, *Shop(store, **{"approval": False} | options).tools]
    return Agent("a", model=Windowed(steps), tools=tools, store=store, limits=Limits(steps=200))


async def test_a_long_run_is_summarized_before_it_overflows(store):
    agent = long_runner(store, 100, approval=lambda ctx, args: args.order == "go/90")
    run = await agent.run("go")
    before = agent.model.requests[-1].messages
    run = await agent.approve(run.id, run.pending[0].id, by="bob")
    model, summaries = agent.model, [e for e in run.events if e.type == "Summarized"]
    assert (run.status, set(outcomes(run)), model.refused) == ("done", {"ok"}, 0)
    assert 5 <= len(summaries) == model.summaries <= 12
    assert model.requests[91].messages[0] == before[0]  # The next process reads the same summary.
    summary, request, *_ = model.requests[-1].messages
    assert f"Summary {model.summaries}." in summary.text and request == UserMessage("go")
    assert 'Done: refund(order="go/0", cents=500)' in summary.text
    replies = [e.reply.usage for e in run.events if e.type == "Replied"]
    assert run.usage.tokens == sum(u.tokens for u in replies + [e.usage for e in summaries])
    assert await replay(agent, run.id)


async def test_a_long_conversation_is_summarized_and_each_request_extends_the_last(store):
    agent = long_runner(store, 1)
    for n in range(60):
        assert (await agent.run(f"task {n}", conversation="c")).status == "done"
    requests = [request.messages for request in agent.model.requests]
    breaks = sum(new[: len(old)] != old for old, new in pairwise(requests))
    assert (agent.model.refused, breaks) == (0, agent.model.summaries) and 2 <= breaks <= 8
    assert "older ones are not listed" in requests[-1][0].text


async def test_a_result_or_an_import_larger_than_the_window_still_fits():
    @tool(effect="read", name="page")
    async def huge(n: int) -> str:
        return "head " + "x" * 30_000 + " tail"

    agent = long_runner(None, 3)
    agent = agent.using(tools=[huge, *agent.tools[1:]])
    await agent.import_history(
        "c", [{"role": role, "content": "z" * 500} for role in ["user", "assistant"] * 50]
    )
    assert ((await agent.run("go", conversation="c")).status, agent.model.refused) == ("done", 0)
    text = agent.model.requests[-1].messages[-1].results[0].text
    assert text.startswith("head") and text.endswith("tail")
