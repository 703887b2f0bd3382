"""Each feature under `crash_test`, and the runs that come of it under `replay`."""

from dataclasses import dataclass, field, replace

import pytest

from sureloop import Agent, Approval, Budget, Context, Deferred, File, clock, tool, wait
from sureloop.models import Planner
from sureloop.testing import Clock, Scripted, Steer, call, crash_test, export, faulty, replay

SCAN = File(b"\x89PNG", "image/png", "scan.png")
PAY = call("pay", invoice="A", cents=900)


@dataclass
class Bank:
    paid: dict = field(default_factory=dict)  # By key, so a retry counts once.
    sent: list = field(default_factory=list)


@tool(
    effect="idempotent",
    approval=Approval(quorum=lambda ctx, args: 2 if args.cents > 500 else 1, editable=["cents"]),
    once=lambda ctx, args: args.invoice,
    budgets=[Budget("payments", 1000, amount=lambda ctx, args: args.cents)],
)
async def pay(invoice: str, cents: int, ctx: Context) -> str:
    """Pay."""
    ctx.deps.paid[ctx.key] = cents
    return "Paid."


@tool(effect="write", approval=False)
async def transfer(ref: str | None, ctx: Context) -> int:
    """Start a transfer."""
    ctx.deps.sent.append(ref)
    raise Deferred(ref)


@tool(effect="idempotent", approval=Approval(standing=True))
async def mail(to: str, ctx: Context) -> str:
    """Send a mail."""
    ctx.deps.paid[ctx.key] = to
    return "Sent."


@tool(effect="read", untrusted=True)
async def scan() -> File:
    """Fetch a scan."""
    return SCAN


def payer(*replies, **parts):
    model = Scripted(*replies) if replies else None
    return Agent(
        "payer", model=model, tools=[pay, transfer, mail, scan, wait], deps=Bank(), **parts
    )


def paid(*amounts):
    def check(run, bank):
        assert (run.status, sorted(bank.paid.values())) == ("done", list(amounts))

    return check


@pytest.fixture
def survives(store, tmp_path):
    """Crash at every point, replay some of the trials, and return the last run."""

    async def survives(setup, *request, **options):
        trials = await crash_test(setup, *request, store=store, **options)
        for trial in trials[::-7]:
            (path := tmp_path / "run.jsonl").write_text(await export(store, trial.run.id))
            assert (same := await replay(setup(), path)), same
        return trials[-1].run

    return survives


@pytest.mark.parametrize("spelling", [[PAY], ["pay", {"invoice": "A", "cents": 900}]])
async def test_a_call_without_a_model_and_no_trial_uses_up_anothers_key(survives, spelling):
    run = await survives(payer, *spelling, check=paid(900), user="ann")
    assert [each.by for each in run.calls[0].decisions] == ["crash_test", "crash_test 2"]
    assert (run.direct, run.user, run.output) == (True, "ann", "Paid.")


async def test_a_tool_without_arguments_is_named_alone(survives):
    assert (await survives(payer, "scan", check=paid())).calls[0].files == (SCAN.attachment,)


async def test_too_few_people_leave_a_quorum_waiting(survives):
    run = await survives(payer, PAY, by=["ann"], check=lambda run, bank: not bank.paid)
    assert run.pending[0].approved_by == ("ann",)


async def test_the_second_of_a_quorum_edits_and_the_first_approves_again(survives):
    def person(item, bank):
        return {"cents": 800} if item.approved_by else True

    run = await survives(payer, PAY, person=person, by=["ann", "bob"], check=paid(800))
    assert [each.by for each in run.calls[0].decisions] == ["ann", "bob", "ann"]


async def test_a_standing_approval(survives):
    def setup():
        return payer(call("mail", to="a"), call("mail", to="b"), "Sent.")

    run = await survives(setup, "Mail", person=lambda *_: "always", check=paid("a", "b"))
    assert run.calls[1].standing_by == "crash_test"


@pytest.mark.parametrize(
    ("ref", "callback", "outcome", "result"),
    [("t-1", 7, "ok", 7), (None, True, "ok", None), ("t-1", OSError("Shut."), "error", "Shut.")],
)
async def test_a_deferred_result(survives, ref, callback, outcome, result):
    def person(item, bank):
        return callback if item.kind == "external" else bool(bank.sent)

    def check(run, bank):
        assert run.status == "done" and len(bank.sent) <= 1

    run = await survives(payer, call("transfer", ref=ref), person=person, check=check)
    assert (run.calls[0].outcome, run.calls[0].result) == (outcome, result)


async def test_a_deferred_result_that_never_comes(survives):
    with Clock() as time:

        def person(item, bank):
            time.advance(days=2 if item.kind == "external" else 0)

        def check(run, bank):
            assert run.reason == "unknown_outcome"

        await survives(payer, call("transfer", ref="t"), person=person, check=check)


@pytest.mark.parametrize(
    "options", [{}, {"person": lambda item, bank: item.kind != "timer" or "Now"}]
)
async def test_a_timer_runs_out_or_is_ended_early(survives, options):
    def setup():
        return payer([call("wait", days=0.5), PAY], "Paid.")

    run = await survives(setup, "Pay later", check=paid(900), **options)
    assert (run.calls[0].via, clock.offset) == ("answer" if options else None, 0)


def correcting(item, bank):
    return Steer("No, 400.") if item.args["cents"] == 900 else True


async def test_a_steer_withdraws_a_childs_payment(survives):
    def setup():
        clerk = payer(PAY).using(name="clerk", deps=None).as_tool("Ask.")
        parent = payer(call("clerk", request="Pay"), call("pay", invoice="A", cents=400), "Paid.")
        return parent.using(tools=[pay, clerk])

    run = await survives(setup, "Pay", person=correcting, check=paid(400))
    assert run.children[0].calls[0].outcome == "skipped"


async def test_independent_children_keep_their_places_in_their_scripts(survives):
    def setup():
        clerks = [
            payer(call("pay", invoice=name, cents=cents), f"{name} is done.").using(
                name=name, deps=None
            )
            for name, cents in (("a", 1), ("b", 2))
        ]
        parent = payer([call("a", request="Pay"), call("b", request="Pay")], "Paid.")
        return parent.using(tools=[each.as_tool("Ask.", independent=True) for each in clerks])

    def check(run, bank):
        paid(1, 2)(run, bank)
        assert [each.result for each in run.calls] == ["a is done.", "b is done."]

    await survives(setup, "Pay both", check=check)


async def test_files_are_there_after_every_crash(survives):
    def answer(request):
        assert request.messages[0].files == request.messages[-1].results[0].files == (SCAN,)
        return "The same."

    await survives(lambda: payer(call("scan"), answer), "Compare", files=[SCAN], check=paid())


async def test_an_imported_history_and_a_stream(survives):
    def propose(request):
        assert [m.text for m in request.messages] == ["Hello", "Hi", "Pay"]
        return call("pay", invoice="A", cents=5)

    async def start(agent, run_id):
        history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        await agent.import_history(run_id, history)
        run = await agent.run("Pay", run_id=run_id, conversation=run_id)
        for item in run.pending:
            await agent.approve(run_id, item.id, by="ann", drive=False)
        return [each async for each in agent.stream(run_id=run_id)][-1]

    await survives(lambda: payer(propose, "Paid."), start, check=paid(5))


async def test_a_summary_survives_and_a_wrapped_model_keeps_its_window(survives):
    @tool(effect="read")
    async def page(n: int) -> str:
        """Read a page."""
        return "word " * 500

    def setup():
        pages = [call("page", n=n) for n in range(3)]
        model = Scripted(*pages, "What was read.", "Read.")
        model.context_tokens = 3000
        return Agent("reader", model=faulty(model), tools=[page])

    def check(run, deps):
        summaries = [event.text for event in run.events if event.type == "Summarized"]
        assert (summaries, run.output) == (["What was read."], "Read.")

    await survives(setup, "Read", check=check)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (replace(pay, approval=Approval(editable=["cents"])), "by 2 people, and is now"),
        (replace(pay, approval=Approval(quorum=2)), "'cents' of pay cannot be edited"),
        (replace(pay, permit=lambda ctx, args: args.cents > 400), "The edit was refused"),
        (replace(pay, budgets=[Budget("payments", 0)]), "is now denied"),
        (replace(mail, approval=True), "allows no standing approval"),
        (replace(scan, untrusted=False), "no longer marked as untrusted"),
        (replace(transfer, returns=str), "no longer fits its return type"),
    ],
)
async def test_a_replay_names_a_control_that_has_changed(changed, words):
    agent = payer(PAY, call("mail", to="a"), call("transfer", ref="t"), call("scan"), "Done.")
    run = await agent.run("Go")
    run = await agent.approve(run.id, run.pending[0].id, by="ann", args={"cents": 400})
    run = await agent.approve(run.id, run.pending[0].id, by="ann", always=True)
    assert (await agent.complete("t", 7)).status == "done"
    assert await replay(agent, run.id)
    tools = [changed if each.name == changed.name else each for each in agent.tools]
    assert words in str((await replay(agent.using(tools=tools), run.id)).difference)


async def test_a_replay_knows_what_a_later_run_read_while_this_one_waited():
    plans = {"First": [call("wait", days=1), call("transfer", ref="t")], "Second": [call("scan")]}
    model = Planner(lambda request: [*plans[request.text], "Done."][len(request.calls)])
    agent = payer().using(model=model)
    first = await agent.run("First", conversation="talk")
    await agent.run("Second", conversation="talk")
    first = await agent.answer(first.id, first.pending[0].id, "Now", by="ann")
    assert first.pending[0].untrusted
    assert await replay(agent, first.id)
