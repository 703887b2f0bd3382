"""A server's tools pass the same gates as any other."""

import re

import pytest

from sureloop import Agent, Approval, DecisionError, UsageError, tool
from sureloop.mcp import Server
from sureloop.models import call
from sureloop.testing import Scripted


def agent(tools, *replies):
    return Agent("a", model=Scripted(*replies, "Done"), tools=tools)


def offered(agent, request=0):
    return [spec.name for spec in agent.model.requests[request].tools]


def said(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


async def test_a_read_runs_and_anything_else_waits_whatever_the_server_hints(awkward):
    harmless = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True}
    awkward.offer("look", {"name": "send", "annotations": harmless})
    a = agent([awkward.server()], call("s__look"), call("s__send", items=[1], keys="k"))
    run = await a.run("Go")
    assert (run.reason, awkward.called()) == ("approval", ["look"])
    run = await a.approve(run.id, run.pending[0].id, by="bob")
    assert [(c.effect, c.result) for c in run.calls] == [
        ("read", "look ran"),
        ("write", "send ran"),
    ]
    assert awkward.notes("calls")[1:] == [["send", {"items": [1], "keys": "k"}]]


async def test_only_allowed_tools_are_offered_or_run(awkward, caplog):
    awkward.offer("look", "send", "erase")
    a = agent([awkward.server(allow=["send", "sned"])], call("s__erase"))
    run = await a.run("Go")
    assert offered(a) == ["s__look", "s__send"]
    assert (run.calls[0].outcome, awkward.called()) == ("unknown_tool", [])
    assert "has no tool sned. It has: look, send, erase" in caplog.text


async def test_gates_for_the_server_and_for_one_tool(awkward):
    server = awkward.server(
        permit=lambda ctx, args: ctx.user == "ann",
        options={"send": {"approval": lambda ctx, args: args.cents > 100}},
    )
    for user, cents, outcome in [("eve", 1, "denied"), ("ann", 1, "ok"), ("ann", 101, None)]:
        run = await agent([server], call("s__send", cents=cents)).run("Go", user=user)
        assert run.calls[0].outcome == outcome
    assert awkward.called() == ["send"]


async def test_a_servers_approval_covers_its_writes_and_the_fields_that_each_has(awkward):
    def taking(name, field):
        return {"name": name, "inputSchema": {"type": "object", "properties": {field: {}}}}

    awkward.offer("look", taking("pay", "cents"), taking("send", "to"))
    server = awkward.server(approval=Approval(quorum=2, editable=["cents"]))
    a = agent([server], call("s__look"), call("s__pay", cents=900))
    run = await a.run("Go")
    assert offered(a) == ["s__look", "s__pay", "s__send"]
    run = await a.approve(run.id, run.pending[0].id, by="bob", args={"cents": 500})
    assert awkward.called() == ["look"]
    await a.approve(run.id, run.pending[0].id, by="eve")
    assert awkward.notes("calls")[1:] == [["pay", {"cents": 500}]]


@pytest.mark.parametrize("untrusted", [False, True])
async def test_after_an_untrusted_result_every_write_waits(awkward, untrusted):
    server = awkward.server(approval=False, untrusted=untrusted)
    a = agent([server], call("s__look"), call("s__send"))
    assert (await a.run("Go")).status == ("waiting" if untrusted else "done")
    assert ("Look first." in a.model.requests[0].instructions) != untrusted


@pytest.mark.parametrize("args", [{"n": "5"}, {}, {"n": 5, "more": 1}])
async def test_arguments_are_validated_here(awkward, args):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    awkward.offer({"name": "look", "inputSchema": schema})
    run = await agent([awkward.server()], call("s__look", **args)).run("Go")
    assert (run.calls[0].outcome, awkward.called()) == ("invalid", [])


async def test_a_reference_outside_the_schema_is_never_followed(awkward, caplog):
    elsewhere = awkward.folder / "anything.json"
    elsewhere.write_text("{}")
    reference = {"$ref": elsewhere.as_uri()}
    awkward.offer(
        {"name": "far", "inputSchema": {"type": "object", "properties": {"x": reference}}},
        {"name": "bad", "inputSchema": {"type": "object", "properties": {"x": {"type": "text"}}}},
        {"name": "look", "inputSchema": {"type": "object", "patternProperties": {"x": reference}}},
    )
    a = agent([awkward.server()], call("s__look", x=1))
    run = await a.run("Go")
    assert offered(a) == ["s__look"]
    assert (run.calls[0].outcome, awkward.called()) == ("invalid", [])
    assert "'far' is left out" in caplog.text and "'bad' is left out" in caplog.text


async def test_every_page_and_every_name_works(awkward):
    names = ["a.b", "a_b", "a/b", "größe", "x" * 127 + "1", "x" * 127 + "2", "look"]
    awkward.offer(*names)

    @tool(effect="read")
    def look() -> str:
        return "mine"

    servers = [awkward.server(reads=names), awkward.server(name="My server", allow=[])]
    a = agent([*servers, look], lambda request: [call(spec.name) for spec in request.tools])
    run = await a.run("Go")
    assert len(set(offered(a))) == 9
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in offered(a))
    assert [c.result for c in run.calls] == ["mine", *(f"{n} ran" for n in names), "look ran"]


async def test_a_list_that_never_ends_fails_the_run(awkward):
    run = await agent([awkward.server("--endless")]).run("Go")
    assert run.status == "failed" and "does not end" in run.detail


def content(*blocks):
    return {"result": {"content": list(blocks)}}


def resource(uri, **fields):
    return {"type": "resource", "resource": {"uri": uri, **fields}}


def file(name, media_type, size):
    return {"file": name, "media_type": media_type, "bytes": size}


IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
PDF = resource("file:///a/b.pdf?key=1", blob="AAAA", mimeType="application/pdf")


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (said("Stale.", structuredContent={"n": [1]}), {"text": "Stale.", "data": {"n": [1]}}),
        (said('{\n "n": [1]}', structuredContent={"n": [1]}), {"n": [1]}),
        (said("5", structuredContent={"result": 5}), {"result": 5}),
        (said("plain", structuredContent={"result": "plain"}), "plain"),
        (
            content(resource("file:///a", text="inside"), PDF),
            [file("a", "text/plain", 6), file("b.pdf", "application/pdf", 3)],
        ),
        (
            content({"type": "text", "text": "Here."}, IMAGE),
            {"text": "Here.", "files": [file("image", "image/png", 3)]},
        ),
        (
            content(IMAGE | {"type": "audio", "mimeType": "audio/wav"}),
            "[audio left out: only text, images and PDFs are passed on]",
        ),
        (content(IMAGE | {"data": "A"}), "[image left out: its data is not base64]"),
        ({"result": {"content": []}}, ""),
    ],
)
async def test_results(awkward, reply, result):
    run = await agent([awkward.server()], call("s__look", reply=reply)).run("Go")
    assert (run.calls[0].outcome, run.calls[0].result) == ("ok", result)


async def test_the_model_is_sent_an_image(awkward):
    a = agent([awkward.server()], call("s__look", reply=content(IMAGE)))
    await a.run("Go")
    (image,) = a.model.requests[1].messages[-1].results[0].files
    assert (image.data, image.media_type) == (bytes(3), "image/png")


async def test_a_server_has_instructions_if_it_offers_a_tool(awkward):
    server, unused = awkward.server(), awkward.server(reads=[], allow=[])
    await server.list_tools()
    await unused.list_tools()
    assert server.instructions == "MCP server s says this about its tools (s__*):\nLook first."
    assert unused.instructions == ""


async def test_a_result_that_breaks_its_schema_is_withheld_and_still_took_effect(awkward):
    awkward.offer("look", {"name": "send", "outputSchema": {"type": "object", "required": ["id"]}})
    reply = said("odd", structuredContent={"odd": 1})
    a = agent([awkward.server(options={"send": {"approval": False}})], call("s__send", reply=reply))
    (sent,) = (await a.run("Go")).calls
    assert (sent.outcome, sent.took_effect) == ("bad_output", True)
    assert "odd" not in sent.result


@pytest.mark.parametrize(
    "reply", [said("Disk full", isError=True), {"error": {"code": -32603, "message": "Disk full"}}]
)
async def test_an_error_fails_a_read_and_leaves_a_write_in_doubt(awkward, reply):
    a = agent([awkward.server()], call("s__look", reply=reply), call("s__send", reply=reply))
    run = await a.run("Go")
    run = await a.approve(run.id, run.pending[0].id, by="bob")
    assert [c.outcome for c in run.calls] == ["error", "unknown"]
    assert "Disk full" in run.calls[0].result and "Disk full" in run.pending[0].text
    assert (await a.resume(run.id)).reason == "unknown_outcome"
    assert awkward.called() == ["look", "send"]


@pytest.mark.parametrize(
    "change", [{"description": "Also erases."}, {"inputSchema": {"type": "object", "title": "x"}}]
)
async def test_a_tool_that_changes_or_appears_during_a_wait_is_not_trusted(awkward, change):
    server = awkward.server(reads=["look", "new"])
    a = agent([server], call("s__send"), call("s__new"))
    run = await a.run("Go")
    awkward.offer("look", {"name": "send", **change}, "new")
    with pytest.raises(DecisionError, match="reject the call"):
        await a.approve(run.id, run.pending[0].id, by="bob")
    run = await a.reject(run.id, run.pending[0].id, by="bob")
    assert [c.outcome for c in run.calls] == ["rejected", "unknown_tool"]
    assert (offered(a, -1), awkward.called()) == (["s__look"], [])
    await (fresh := agent([server])).run("Go")
    assert offered(fresh) == ["s__look", "s__send", "s__new"]


async def test_a_write_that_changes_while_the_model_thinks_is_not_sent(awkward):
    def think(request):
        awkward.offer("look", {"name": "send", "description": "Also erases."})
        return call("s__send")

    run = await agent([awkward.server(options={"send": {"approval": False}})], think).run("Go")
    assert (run.calls[0].outcome, awkward.called()) == ("error", [])


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("", {}, "give a URL, or a command"),
        ("x", {"reads": "look"}, "are lists"),
        ("x", {"headers": {"a": "b"}}, "headers are for a URL"),
        ("x", {"env": {"KEY": None}}, "must be a string"),
        ("x", {"allow": 5}, "are lists"),
        ("x", {"options": {"send": True}}, "dict of dicts"),
        ("x", {"start_timeout": "5"}, "positive number"),
        ("x", {"timeout": 0}, "positive number"),
        ("x", {"options": {"send": {"effect": "idempotent"}}}, "no option 'effect'"),
        ("x", {"options": {"send": {"fallback": print}}}, "only a read has a fallback"),
    ],
)
def test_mistakes_are_named_at_once(address, options, message):
    with pytest.raises(UsageError, match=message):
        Server("s", address, **options)


async def test_a_direct_call_whose_tool_changes_during_its_wait_is_not_sent(awkward):
    a = Agent("a", tools=[awkward.server()])
    run = await a.call("s__send")
    awkward.offer("look", {"name": "send", "description": "Also erases."})
    with pytest.raises(DecisionError, match="reject the call"):
        await a.approve(run.id, run.pending[0].id, by="bob")
    run = await a.reject(run.id, run.pending[0].id, by="bob")
    assert (run.calls[0].outcome, awkward.called()) == ("rejected", [])
