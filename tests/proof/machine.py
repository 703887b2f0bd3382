"""A state machine in which Hypothesis is the scheduler, the model, the services and the people.

Each verb runs in a simulated process. A rule moves one of them on, kills it, or starts another.
What really happened is kept in `World`, apart from the journal, and the invariants compare the two.
"""

import json
import secrets
import sys
from contextlib import aclosing

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from proof.application import THEMES, VERSIONS, pick, writes_in
from proof.processes import Process, Scheduler
from proof.world import LOST_REPLY, World

from sureloop import DecisionError, Limits, Run, RunBusy, UnknownRun, UsageError
from sureloop.errors import MissingCode, UnknownRef
from sureloop.stores import Query
from sureloop.testing import Clock, replay
from sureloop.testing.mortal import Crash

AMPLE = Limits(steps=100, repeats=100, invalid_replies=100)
PEOPLE = ["ann", "bob", "Bob", "eve"]
PLACES = ["in a write", "letting go", "in the model", "before Attempted", "after a commit", None]

# A rule takes any number and wraps it round, so that what is drawn never depends on the state.
numbers = st.integers(0, 59)
choices = st.lists(numbers, min_size=1, max_size=8)
# What happens at each of a process's next stops, and the place at which it stays, if any.
moves = st.tuples(choices, st.sampled_from(["the end"] * 3 + PLACES))
hosts = st.sampled_from(["a new process"] * 3 + ["the last process"] * 2 + ["an old process"])


class Machine(RuleBasedStateMachine):
    def __init__(self, store, theme):
        super().__init__()
        self.scheduler = Scheduler()
        self.do = self.scheduler.loop.run_until_complete
        self.clock = Clock().__enter__()
        self.world = world = World(store, theme)
        self.reader = VERSIONS["current"][0].using(name=world.name, store=world.store, deps=world)
        self.processes, self.verbs, self.streams, self.resumes = [], [], [], []
        self.read = None  # The runs, until something moves.
        self.shown = []  # Every item that the people have ever seen, stale ones too.
        self.orderly = True  # So far every run was left to a driver who lived to finish.
        self.mixed_versions = False

    # Processes.

    def start(self, act, host="a new process", *, as_child=False, refusals=()):
        """Have a process begin `act(agent)`."""
        last = self.processes[-1] if self.processes else None
        if host == "the last process" and last and not last.died:
            process = last
        else:
            old = host == "an old process" and self.mixed_versions
            version = pick(list(VERSIONS)[1:], len(self.processes)) if old else "current"
            self.processes.append(process := Process(self.scheduler, self.world, version))
        self.orderly &= process.version == "current" and not as_child
        parent, child = VERSIONS[process.version]
        agent = child if as_child else parent.using(name=self.world.name)

        async def verb():
            try:
                await act(agent.using(store=process, deps=self.world))
            except* (Crash, RunBusy, DecisionError, *refusals):
                pass
            except* UnknownRun:
                self.world.expect(self.world.deleted, "lost a run")
            except* MissingCode:
                self.world.expect(self.mixed_versions, "refused a run that it has the code for")

        self.read = None
        self.verbs.append(process.start(verb()))
        return process

    @property
    def live(self):
        return [process for process in self.processes if process.busy]

    def carry_on(self, process, moves):
        choices, until = moves
        self.read = None
        process.move(choices * 100 if until else choices, until or "nowhere")

    def finish_all(self, choice=0):
        for _ in range(100):
            for process in self.live:
                self.carry_on(process, ([choice], "the end"))
        assert not self.live, "hung"

    def runs(self):
        self.read = self.read or self.do(self.reader.runs())[::-1]
        return self.read

    def unended(self):
        return [run for run in self.runs() if run.status not in ("done", "cancelled")]

    def waiting(self):
        return [(run.id, item) for run in self.runs() for item in run.pending]

    @initialize(mixed=st.booleans(), first=choices, moves=moves)
    def first_decision(self, mixed, first, moves):
        """Most of what can go wrong comes after one, so every example starts there."""
        self.mixed_versions = mixed
        self.request(True, "a new process", (first, "the end"))
        self.decide(0, 0, "a new process", moves)

    @rule(which=numbers, moves=moves)
    def step(self, which, moves):
        if self.live:
            self.carry_on(pick(self.live, which), moves)

    @rule(which=numbers, dies=st.booleans())
    def crash_or_lose_the_lease(self, which, dies):
        if self.live:
            self.orderly, self.read = False, None
            process = pick(self.live, which)
            process.kill() if dies else self.do(process.lose_claims())

    @rule(hours=st.sampled_from([2, 2, 4, 25]), host=hosts, moves=moves, sweep=st.booleans())
    def time_passes(self, hours, host, moves, sweep):
        self.clock.advance(hours=hours)
        if sweep:
            self.carry_on(self.start(lambda agent: agent.recover(), host), moves)

    # What users do.

    @rule(in_conversation=st.booleans(), host=hosts, moves=moves)
    def request(self, in_conversation, host, moves):
        if len(self.runs()) < 4:
            talk, run_id = self.world.name if in_conversation else None, secrets.token_hex(6)
            options = {"run_id": run_id, "conversation": talk, "metadata": talk or run_id}
            self.carry_on(self.start(lambda agent: agent.run("Go", **options), host), moves)

    @rule(which=numbers, moves=moves)
    def call_without_a_model(self, which, moves):
        if len(self.runs()) < 4:
            write, talk = pick(writes_in(THEMES[self.world.theme]), which), self.world.name
            what, options = (write.tool, json.loads(write.arguments)), {"conversation": talk}
            process = self.start(lambda agent: agent.call(*what, metadata=talk, **options))
            self.carry_on(process, moves)

    @rule(which=numbers, streamed=st.booleans(), host=hosts, moves=moves)
    def resume(self, which, streamed, host, moves):
        if not (runs := self.unended()):
            return
        run_id = pick(runs, which).id

        async def stream(agent):
            async with aclosing(agent.stream(run_id=run_id)) as events:
                seen = [each async for each in events if isinstance(each, Run) or each.seq]
            run, got = seen.pop(), [event.seq for event in seen]
            expected = list(range(known + 1, known + 1 + len(got)))
            self.world.expect(got == expected and len(got) <= len(run.events), "streamed wrongly")

        known = len(pick(runs, which).events)
        self.world.stopped.discard(run_id)
        process = self.start(stream if streamed else lambda agent: agent.resume(run_id), host)
        self.resumes.append(self.verbs[-1])
        self.streams += [(process, self.verbs[-1])] if streamed else []
        self.carry_on(process, moves)

    @precondition(lambda self: self.streams)
    @rule(moves=moves)
    def close_a_stream(self, moves):
        process, task = self.streams.pop()
        if task.cancel():
            self.orderly = False  # It may leave with another run's decision in its hands.
            self.scheduler.run_until_idle()
            self.carry_on(process, moves)

    @rule(which=numbers, drive=st.booleans(), host=hosts, moves=moves)
    def steer(self, which, drive, host, moves):
        if runs := [run for run in self.unended() if not run.direct]:
            run_id, text = pick(runs, which).id, f"No, {secrets.token_hex(4)}."

            async def steer(agent):
                await agent.steer(run_id, text, by="ann", drive=drive)
                self.world.steer_returned(run_id, text)

            self.orderly &= drive
            self.carry_on(self.start(steer, host), moves)

    @rule(which=numbers, host=hosts, moves=moves)
    def cancel_or_delete(self, which, host, moves):
        if not self.runs():
            return
        run = pick(self.runs(), which)

        async def cancel(agent):
            if (await agent.cancel(run.id, by="ann")).status == "cancelled":
                self.world.cancelled.add(run.id)

        async def delete_and_deliver_again(agent):
            await agent.delete(run.id)
            self.world.deleted.add(run.id)
            await agent.run("Go", run_id=run.id, metadata=run.metadata)

        if run.status in ("done", "cancelled") and which % 3:
            process = self.start(delete_and_deliver_again, host, refusals=[UsageError])
        else:
            process = self.start(cancel, host)
        self.carry_on(process, moves)

    # What approvers and services do.

    @rule(which=numbers, choice=st.integers(0, 2309), host=hosts, moves=moves)
    def decide(self, which, choice, host, moves):
        self.shown += [entry for entry in self.waiting() if entry not in self.shown]
        if not (items := self.shown if choice % 5 == 4 else self.waiting()):
            return
        run_id, item = pick(items, which)
        as_child = item.run_id != run_id and choice % 2 == 1
        drive = choice % 7 != 6
        self.orderly &= drive
        if act := self.person(item.run_id if as_child else run_id, item, choice, drive):
            self.carry_on(self.start(act, host, as_child=as_child), moves)

    @rule(which=numbers, choice=st.integers(0, 2309), host=hosts, moves=moves)
    def decide_more(self, which, choice, host, moves):
        """Hypothesis picks evenly among rules, and a quorum takes several decisions."""
        self.decide(which, choice, host, moves)

    def person(self, run_id, item, choice=0, drive=True, by=None):
        world, call = self.world, item.call
        options = {"by": by or pick(PEOPLE, choice // 3), "drive": drive}
        if item.kind in ("handoff", "timer"):
            return lambda agent: agent.answer(run_id, item.id, "Go on", **options)
        if item.kind == "external":
            return self.callback(world.jobs[call], choice, drive)
        if item.kind == "unknown_outcome":
            if call in world.under_way:
                return None  # Nobody can truthfully say yet.
            if call in world.jobs and world.jobs[call].succeeded is None:
                world.misjudged.add(call)
            happened = call in world.effects
            return lambda agent: agent.settle(run_id, item.id, happened=happened, **options)

        async def reject(agent):
            await agent.reject(run_id, item.id, **options)
            world.rejected.add(call)

        if choice % 11 > 8:
            return reject
        if choice % 3 == 1 and item.tool == "wire":
            options["args"] = {"n": pick([1, 3, 2], choice // 12)}
        if choice % 3 != 2 and item.tool == "mail":
            options["always"] = True
            world.standing.add((world.starts[run_id].metadata, world.proposals[call].agent))
        if self.clock.now() < item.expires_at:
            world.approvals[call].append((options["by"], item.args | options.get("args", {}), item))
        return lambda agent: agent.approve(run_id, item.id, **options)

    @precondition(lambda self: self.world.jobs)
    @rule(which=numbers, choice=numbers, host=hosts, moves=moves)
    def call_back(self, which, choice, host, moves):
        """A callback may come early, twice, late, or after a cancel."""
        job = pick(list(self.world.jobs.values()), which)
        self.carry_on(self.start(self.callback(job, choice), host), moves)

    def callback(self, job, choice=0, drive=True):
        world = self.world
        world.finish_job(job, succeeds=choice % 3 != 2)

        async def complete(agent):
            outcome = {"result": "ok"} if job.succeeded else {"error": "It bounced."}
            try:
                await agent.complete(job.call if choice % 2 else job.key, drive=drive, **outcome)
            except UnknownRef:  # Only the key is sure to be known before the tool has returned.
                world.expect(choice % 2 or job.root in world.deleted, "lost a callback")
            except DecisionError:
                world.expect(False, "lost a callback")
            else:
                world.delivered.add(job.call)

        return complete

    # What must hold.

    @invariant()
    def all_is_well(self):
        world = self.world
        for verb in self.verbs:
            if verb.done() and not verb.cancelled():
                verb.result()
        assert not world.wrongs, world.wrongs[0]
        runs = self.runs()
        for run in (member for root in runs for member in root.tree()):
            for call in run.calls:
                self.check_call(run, call)
        if all(task.done() for task in self.resumes):
            world.stopped = {run.id for run in runs if run.reason == "interrupted"}
        if self.orderly and not self.live:
            assert "running" not in [run.status for run in runs], "stranded"
        rows = self.do(world.store.find(Query(agent=world.name)))[::-1]
        listed = [(row.status, row.pending) for row in rows]
        assert listed == [(run.status, run.pending[:5]) for run in runs], "misindexed"

    def check_call(self, run, call):
        world = self.world
        is_real = call.tool != "nothing" and "approved" not in call.args
        assert not (is_real and call.outcome in ("invalid", "unknown_tool")), "destroyed a call"
        if call.child:
            changes = {
                c.id for child in run.children if child.id == call.child for c in child.calls
            }
            changed = changes & world.effects.keys() - world.misjudged
            assert not (changed and "changed nothing" in str(call.result)), "misreported a child"
        elif call.id in world.misjudged and call.id not in world.delivered:
            return
        elif call.outcome not in (None, "unknown"):
            assert call.took_effect == (call.id in world.effects), "misreported"
            if call.took_effect and "did_not_happen" in [each.decision for each in call.decisions]:
                assert call.waiting or call.decisions[-1].decision == "happened", "hid a dispute"
        else:
            assert call.id not in world.delivered, "lost a callback"

    def nothing_is_left_behind_by_a_sweep(self):
        """Once nothing is due, all that is left waits for a person, who has been told."""
        self.clock.advance(hours=1)  # Past the backoff of any notification.
        for _ in range(20):
            self.start(lambda agent: agent.recover())
            self.finish_all()
            if not self.do(self.reader.due()):
                break
        else:
            raise AssertionError(f"never at rest: {self.runs()}")
        self.read = None
        for run in self.runs():
            interrupted = any(each.reason == "interrupted" for each in run.tree())
            halts = [e for e in run.events if e.type in ("Halted", "Resumed")]
            if interrupted or (halts and getattr(halts[-1], "reason", "") == "interrupted"):
                continue
            assert run.status != "running", "lost a wake-up"
            own = {call.id for each in run.tree() for call in each.calls if call.waiting}
            assert {item.call for item in run.pending} == own, f"lost a wake-up: {run.report()}"
            for item in run.pending:
                assert not item.expired, "lost a wake-up"
                told = (item.id, item.since) in self.world.notified
                assert told or not item.needs_person, "never notified"

    def every_run_can_be_brought_to_an_end(self):
        world = self.world
        world.winding_up = True
        self.finish_all(LOST_REPLY)
        self.all_is_well()
        self.nothing_is_left_behind_by_a_sweep()
        # Whatever state the conversation is in, the customer may write again.
        self.start(lambda a: a.run("And now?", conversation=world.name, metadata=world.name))
        for turn in range(100):
            self.finish_all()
            if jobs := [job for job in world.jobs.values() if job.succeeded is None]:
                self.start(self.callback(jobs[0]))
            elif self.do(self.reader.due()):
                self.start(lambda agent: agent.recover())
            elif waiting := [each for each in self.waiting() if not each[1].expired]:
                self.start(self.person(*waiting[0], by=pick(["ann", "bob"], turn)))
            elif unended := self.unended():
                assert unended[0].status != "running", "stuck"
                world.stopped.clear()
                self.start(lambda agent, run=unended[0]: agent.resume(run.id, limits=AMPLE))
            else:
                break
        else:
            raise AssertionError(f"stuck: {[run.report() for run in self.unended()]}")
        for run in self.runs():
            for child in run.tree():
                assert not child.pending and child.status != "running", f"orphaned: {child}"
            if not (self.mixed_versions or world.deleted):
                assert (same := self.do(replay(self.reader, run.id))), f"replayed wrongly: {same}"

    def teardown(self):
        try:
            if self.processes and not sys.exception():
                self.every_run_can_be_brought_to_an_end()
                self.all_is_well()
        finally:
            for process in self.live:
                process.kill()
            self.clock.__exit__()
            self.scheduler.loop.close()
