"""A state machine in which a seeded random walk is the scheduler, the model and the people.

Each verb runs in a simulated process. A step moves one of them on, kills it, or starts another.
What really happened is kept in `World`, apart from the journal, and the invariants compare the two.
"""

import json
import random
import secrets
from contextlib import aclosing

from proof.application import THEMES, VERSIONS, pick, writes_in
from proof.invariants import check_at_rest, check_runs
from proof.processes import Process, Scheduler
from proof.world import LOST_REPLY, World

from sureloop import DecisionError, Limits, Run, RunBusy, UnknownRun, UsageError
from sureloop.errors import MissingCode, UnknownRef
from sureloop.stores import Query
from sureloop.testing import Clock, replay
from sureloop.testing.mortal import Crash

STEPS, MOST_RUNS = 25, 4
AMPLE = Limits(steps=100, repeats=100, invalid_replies=100)
PEOPLE = ["ann", "ann", "bob", "Bob", "eve"]
PLACES = ["in a write", "letting go", "in the model", "after a commit", "in a notification"]
PLACES += ["before Attempted", "before Admitted", "before Decided", "before Delegated"]
WEIGHTS = {
    "move_on": 6,
    "decide": 8,
    "request": 3,
    "call_back": 3,
    "crash": 2,
    "resume": 2,
    "steer": 2,
    "time_passes": 1,
    "close_a_stream": 2,
    "lose_the_lease": 1,
    "cancel": 1,
    "delete": 1,
    "call_without_a_model": 1,
}


class Machine:
    def __init__(self, store, theme, seed):
        self.random, self.scheduler = random.Random(f"{theme} {seed}"), Scheduler()
        self.do = self.scheduler.loop.run_until_complete
        self.world = world = World(store, theme)
        self.reader = VERSIONS["current"][0].using(name=world.name, store=world.store, deps=world)
        self.live, self.last = [], None  # Processes.
        self.verbs, self.streams, self.resumes = [], [], []  # Tasks.
        self.read = {}  # The runs by id, as they were last read.
        self.shown = []  # Every item that the people have ever seen, stale ones too.
        self.orderly = True  # So far every run was left to a driver who lived to finish.
        self.mixed_versions = self.chance(0.3)
        self.steps = []

    def walk(self):
        # Each example leaves out some kinds of step, so that the others can go deep.
        kinds = [kind for kind, weight in WEIGHTS.items() if weight > 2 or self.chance(0.5)]
        try:
            with Clock() as self.clock:
                for kind in self.random.choices(kinds, [WEIGHTS[k] for k in kinds], k=STEPS * 4):
                    if len(self.steps) < STEPS and getattr(self, kind)():
                        self.steps.append(kind)
                        self.all_is_well()
                self.every_run_can_be_brought_to_an_end()
                self.all_is_well()
        finally:
            for process in self.live * 2:  # One may be waiting for another.
                process.kill()
            self.scheduler.loop.close()

    def chance(self, probability):
        return self.random.random() < probability

    def any_of(self, items):
        return self.random.choice(items) if items else None

    # Processes.

    def start(self, act, *, as_child=False, current=False, refusals=()):
        """Have a process begin `act(agent)`."""
        anywhere, process = not (current or self.world.winding_up), self.last
        if not (anywhere and process and not process.died and self.chance(0.25)):
            old = anywhere and self.mixed_versions and self.chance(0.4)
            version = self.any_of(list(VERSIONS)[1:]) if old else "current"
            self.last = process = Process(self.scheduler, self.world, version)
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

        self.verbs.append(process.start(verb()))
        self.live += [] if process in self.live else [process]
        return process

    def carry_on(self, process):
        """Take it to its end, to some place, or through a few stops."""
        stops, until = self.random.choice([(60, None), (60, None), (60, "a place"), (6, None)])
        choices = [
            self.random.randrange(420) for _ in range(self.random.randint(stops // 2, stops))
        ]
        self.move(process, choices, until and self.any_of(PLACES))
        return True

    def move(self, process, choices, until=None):
        process.move(choices, until)
        self.live = [each for each in self.live if each.busy]

    def finish_all(self, choice=0):
        for _ in range(50):
            for process in self.live:
                self.move(process, [choice] * 50)
        assert not self.live, "hung"

    def runs(self):
        for run_id in list(self.world.changed):
            try:
                self.read[run_id] = self.do(self.reader.get(run_id))
            except UnknownRun:
                assert run_id in self.world.deleted, "lost a run"
                self.read.pop(run_id, None)
        self.world.changed.clear()
        return list(self.read.values())

    def unended(self):
        return [run for run in self.runs() if run.status not in ("done", "cancelled")]

    def waiting(self):
        return [(run.id, item) for run in self.runs() for item in run.pending]

    # Each kind of step returns something false if it cannot be taken now.

    def move_on(self):
        return self.live and self.carry_on(self.any_of(self.live))

    def crash(self):
        if process := self.any_of(self.live):
            self.orderly = False
            process.kill()
            self.move(process, [])
        return process

    def lose_the_lease(self):
        if process := self.any_of(self.live):
            self.orderly = False
            self.do(process.lose_claims())
        return process

    def time_passes(self):
        self.clock.advance(hours=self.any_of([2, 2, 4, 25]))
        return self.chance(0.3) or self.carry_on(self.start(lambda agent: agent.recover()))

    # What users do.

    def request(self):
        if len(self.runs()) >= MOST_RUNS:
            return False
        talk, run_id = self.world.name if self.chance(0.5) else None, secrets.token_hex(6)
        options = {"run_id": run_id, "conversation": talk, "metadata": talk or run_id}
        if self.chance(0.2):
            return self.stream(0, text="Go", **options)
        return self.carry_on(self.start(lambda agent: agent.run("Go", **options)))

    def call_without_a_model(self):
        if len(self.runs()) >= MOST_RUNS:
            return False
        write, talk = self.any_of(writes_in(THEMES[self.world.theme])), self.world.name
        what, options = (write.tool, json.loads(write.arguments)), {"conversation": talk}
        process = self.start(
            lambda agent: agent.call(*what, metadata=talk, **options), current=True
        )
        return self.carry_on(process)

    def resume(self):
        if not (run := self.any_of(self.unended())):
            return False
        self.world.stopped.discard(run.id)
        if self.chance(0.5):
            self.stream(len(run.events), run_id=run.id)
        else:
            self.carry_on(self.start(lambda agent: agent.resume(run.id)))
        self.resumes.append(self.verbs[-1])
        return True

    def stream(self, known, **options):
        async def listen(agent):
            async with aclosing(agent.stream(**options)) as events:
                *seen, run = [each async for each in events if isinstance(each, Run) or each.seq]
            new = list(run.events[known:])
            self.world.expect(seen == new[: len(seen)], "streamed wrongly")

        process = self.start(listen)
        self.streams.append((process, self.verbs[-1]))
        return self.carry_on(process)

    def close_a_stream(self):
        if not self.streams:
            return False
        process, task = self.streams.pop()
        if not task.cancel():
            return False
        self.orderly = False  # It may leave with a decision in its hands, for `recover` to find.
        self.scheduler.run_until_idle()
        return self.carry_on(process)

    def steer(self):
        if not (run := self.any_of([run for run in self.unended() if not run.direct])):
            return False
        text, drive = f"No, {secrets.token_hex(4)}.", self.chance(0.7)
        self.orderly &= drive

        async def steer(agent):
            await agent.steer(run.id, text, by="ann", drive=drive)
            self.world.steer_returned(run.id, text)

        return self.carry_on(self.start(steer))

    def cancel(self):
        run = self.any_of(self.unended())

        async def cancel(agent):
            if (await agent.cancel(run.id, by="ann")).status == "cancelled":
                self.world.cancelled.add(run.id)

        return run and self.carry_on(self.start(cancel))

    def delete(self):
        run = self.any_of([run for run in self.runs() if run.status in ("done", "cancelled")])

        async def delete_and_deliver_again(agent):
            await agent.delete(run.id)
            self.world.deleted.add(run.id)
            self.world.changed[run.id] = True
            await agent.run("Go", run_id=run.id, metadata=run.metadata)

        return run and self.carry_on(self.start(delete_and_deliver_again, refusals=[UsageError]))

    # What approvers and services do.

    def decide(self):
        self.shown += [entry for entry in self.waiting() if entry not in self.shown]
        if not (items := self.shown if self.chance(0.2) else self.waiting()):
            return False
        run_id, item = self.any_of(items)
        as_child, drive = item.run_id != run_id and self.chance(0.4), self.chance(0.85)
        self.orderly &= drive
        act = self.person(item.run_id if as_child else run_id, item, self.any_of(PEOPLE), drive)
        return act and self.carry_on(self.start(act, as_child=as_child))

    def person(self, run_id, item, by, drive=True):
        world, call, options = self.world, item.call, {"by": by, "drive": drive}
        if item.kind in ("handoff", "timer"):
            return lambda agent: agent.answer(run_id, item.id, "Go on", **options)
        if item.kind == "external":
            return self.callback(world.jobs[call], drive)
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

        if self.chance(0.15):
            return reject
        if item.tool == "wire" and self.chance(0.3):
            options["args"] = {"n": self.any_of([1, 2, 3])}
        if item.tool == "mail" and self.chance(0.6):
            options["always"] = True
            world.standing.add((world.starts[run_id].metadata, world.proposals[call].agent))
        if self.clock.now() < item.expires_at:
            world.approvals[call].append((by, item.args | options.get("args", {}), item))
        return lambda agent: agent.approve(run_id, item.id, **options)

    def call_back(self):
        """A callback may come early, twice, late, or after a cancel."""
        job = self.any_of(list(self.world.jobs.values()))
        return job and self.carry_on(self.start(self.callback(job)))

    def callback(self, job, drive=True):
        world, by_key = self.world, self.chance(0.5)
        world.finish_job(job, succeeds=self.chance(0.7))

        async def complete(agent):
            outcome = {"result": "ok"} if job.succeeded else {"error": "It bounced."}
            try:
                await agent.complete(job.key if by_key else job.call, drive=drive, **outcome)
            except UnknownRef:  # Only the key is sure to be known before the tool has returned.
                world.expect(not by_key or world.deleted, "lost a callback")
            except DecisionError:
                world.expect(False, "lost a callback")
            else:
                world.delivered.add(job.call)

        return complete

    # What must hold.

    def all_is_well(self):
        world = self.world
        for verb in self.verbs:
            if verb.done() and not verb.cancelled():
                verb.result()
        assert not world.wrongs, world.wrongs[0]
        runs = self.runs()
        check_runs(world, runs)
        if all(task.done() for task in self.resumes):
            world.stopped = {run.id for run in runs if run.reason == "interrupted"}
        if self.orderly and not self.live:
            assert "running" not in [run.status for run in runs], "stranded"
        rows = self.do(world.store.find(Query(agent=world.name)))[::-1]
        listed = [(row.status, row.pending) for row in rows]
        assert listed == [(run.status, run.pending[:5]) for run in runs], "misindexed"

    def sweep(self):
        self.clock.advance(minutes=15)  # Past the backoff of any notification.
        for _ in range(20):
            self.start(lambda agent: agent.recover())
            self.finish_all()
            if not self.do(self.reader.due()):
                return check_at_rest(self.world, self.runs())
        raise AssertionError("never at rest")

    def every_run_can_be_brought_to_an_end(self):
        world = self.world
        world.winding_up = True
        self.finish_all(LOST_REPLY)
        self.all_is_well()
        self.sweep()
        # Whatever state the conversation is in, the customer may write again.
        self.start(lambda a: a.run("And now?", conversation=world.name, metadata=world.name))
        for turn in range(100):
            self.finish_all()
            if jobs := [job for job in world.jobs.values() if job.succeeded is None]:
                self.start(self.callback(jobs[0]))
            elif self.do(self.reader.due()):
                self.start(lambda agent: agent.recover())
            elif waiting := [each for each in self.waiting() if not each[1].expired]:
                self.start(self.person(*waiting[0], pick(["ann", "bob"], turn)))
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
