"""What the journal must say, given what really happened in the state machine."""


def check_runs(world, runs):
    for run in (member for root in runs for member in root.tree()):
        for call in run.calls:
            check_call(world, run, call)
    pending = (
        item
        for root in runs
        for run in root.tree()
        for item in run.pending
        if item.run_id == run.id
    )
    asking = (item for item in pending if item.kind == "approval" and not item.expired)
    invoices = [item.args["invoice"] for item in asking if item.summary == "new"]
    assert len(set(invoices)) == len(invoices), "key used twice"


def check_call(world, run, call):
    is_real = call.tool != "nothing" and "approved" not in call.args
    assert not (is_real and call.outcome in ("invalid", "unknown_tool")), "destroyed a call"
    if call.child:
        child = (each for each in run.children if each.id == call.child)
        below = {write.id for each in child for write in each.writes()}
        changed = below & world.effects.keys() - world.misjudged
        assert not (changed and "changed nothing" in str(call.result)), "misreported a child"
    elif call.id in world.misjudged and call.id not in world.delivered:
        return
    elif call.outcome not in (None, "unknown"):
        assert call.took_effect == (call.id in world.effects), "misreported"
        if call.took_effect and "did_not_happen" in [each.decision for each in call.decisions]:
            assert call.waiting or call.decisions[-1].decision == "happened", "hid a dispute"
    else:
        assert call.id not in world.delivered, "lost a callback"


def check_at_rest(world, runs):
    """Once nothing is due, a run lists just what its calls wait for, and people have been told."""
    for run in runs:
        halts = [event for event in run.events if event.type in ("Halted", "Resumed")]
        if halts and getattr(halts[-1], "reason", "") == "interrupted":
            continue
        assert run.status != "running", "lost a wake-up"
        waiting = {call.id for each in run.tree() for call in each.calls if call.waiting}
        assert {item.call for item in run.pending} == waiting, "lost a wake-up"
        for item in run.pending:
            assert not item.expired, "lost a wake-up"
            assert (item.id, item.since) in world.notified or not item.needs_person, (
                "never notified"
            )
