"""A state machine in which a seeded random walk is the scheduler, the model and the people.

Each verb runs in a simulated process. A step moves one of them on, kills it, or starts another.
What really happened is kept in `World`, apart from the journal, and the invariants compare the two.
"""

import random
from functools import partial

from proof.application import VERSIONS, pick
from proof.invariants import check_at_rest, check_runs
from proof.people import PLACES, People
from proof.processes import Process, Scheduler
from proof.world import LOST_REPLY, World

from sureloop import DecisionError, Limits, RunBusy, StoreError, UnknownRun
from sureloop.errors import MissingCode
from sureloop.stores import Query
from sureloop.testing import Clock, replay
from sureloop.testing.mortal import Crash

STEPS = 25
AMPLE = Limits(tokens=1000, steps=100, repeats=100, invalid_replies=100)
WEIGHTS = {
    "move_on": 6,
    "decide": 8,
    "race": 4,
    "decide_too_late_for_the_driver": 3,
    "request": 3,
    "call_back": 3,
    "crash": 2,
    "resume": 2,
    "steer": 2,
    "time_passes": 1,
    "close_a_stream": 2,
    "lose_the_lease": 1,
    "lose_the_store": 1,
    "approve_all": 1,
    "cancel": 2,
    "delete": 1,
    "call_without_a_model": 1,
}
UPSETS = ("crash", "lose_the_lease", "lose_the_store", "close_a_stream")
RACES = [
    ["decide"],
    ["request"],
    ["request", "steer"],
    ["request", "decide"],
    ["decide", "call_back", "steer", "resume", "cancel"],
]


class Machine(People):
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
        self.calm = self.chance(0.25)  # Then the example stays orderly.
        self.mixed_versions = self.upset(0.4)
        self.steps, self.holding = [], False

    def walk(self):
        # Each example leaves out some kinds of step, so that the others can go deep.
        kinds = [kind for kind, weight in WEIGHTS.items() if weight > 2 or self.chance(0.5)]
        kinds = [kind for kind in kinds if not (self.calm and kind in UPSETS)]
        walk = self.random.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=STEPS * 4)
        try:
            with Clock() as self.clock:
                for kind in ["rush", *walk] if self.chance(0.3) else walk:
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

    def upset(self, probability):
        return not self.calm and self.chance(probability)

    def some_choices(self, count):
        return [self.random.randrange(420) for _ in range(count)]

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
            except* (Crash, RunBusy, StoreError, DecisionError, *refusals):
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
        if self.holding:
            return True
        stops, until = self.random.choice([(60, None), (60, None), (60, "a place"), (6, None)])
        choices = self.some_choices(self.random.randint(stops // 2, stops))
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

    def hold(self, step):
        """Begin a step, and leave its process at its first stop."""
        self.holding = True
        began, self.holding = step(), False
        return began

    def together(self, steps, place):
        """Begin these steps, hold each at a place, and then shuffle the rest of their stops."""
        for step in steps:
            self.hold(step)
        for process in self.live if place else ():
            self.move(process, self.some_choices(40), place)
        for _ in range(self.random.randint(20, 120)):
            if self.live:
                self.move(self.any_of(self.live), self.some_choices(1))
        return True

    def race(self):
        steps = [getattr(self, kind) for kind in self.random.choices(self.any_of(RACES), k=3)]
        return self.together(steps, self.any_of([None, "before Attempted", "before Admitted"]))

    def rush(self):
        """Requests come at once and are approved at once, so each looks before any commits."""
        self.together([self.request] * 3, "before Admitted")
        return self.together(
            [partial(self.decide, it) for it in self.waiting()], "before Attempted"
        )

    def decide_too_late_for_the_driver(self):
        """The driver has found nothing more to do, and still holds the run."""
        if began := self.hold(self.any_of([self.request, self.decide])):
            self.move(self.last, self.some_choices(60), "letting go")
            self.decide()
        return began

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

    def lose_the_store(self):
        if process := self.any_of(self.live):
            self.orderly, process.outage = False, self.any_of(["before", "after"])
        return process

    def time_passes(self):
        self.clock.advance(hours=self.any_of([2, 2, 4, 25]))
        return self.chance(0.3) or self.carry_on(self.start(lambda agent: agent.recover()))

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
