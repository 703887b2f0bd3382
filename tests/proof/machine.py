"""A state machine in which Hypothesis is the scheduler, the model, the services and the person.

Each verb runs as a process that stops before and after every commit, in every model request and
in every tool. A rule moves one of them on, kills it, or starts another. What really happened is
kept in `World`, apart from the journal, and the invariants compare the two.
"""

import asyncio
import secrets
import sys
from contextlib import suppress
from unittest import mock

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from proof.world import LOST_REPLY, Process, World
from sureloop.driver import Driver

from sureloop import DecisionError, Limits, RunBusy
from sureloop.stores import Query
from sureloop.testing import Clock, replay
from sureloop.testing.mortal import Crash

# A rule takes any number and wraps it round, so that what is drawn never depends on the state.
numbers = st.integers(0, 59)
choices = st.lists(numbers, min_size=1, max_size=8)
# What happens at each of a process's next stops, and the place at which it stays, if any.
moves = st.tuples(
    choices,
    st.sampled_from(["the end", "in a write", "letting go", "in the model", None]),
)


class Machine(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.runner = asyncio.Runner()
        self.do = self.runner.get_loop().run_until_complete
        self.clock = Clock().__enter__()
        self.world = World(store)
        self.reader = self.world.agent(None)
        self.live = []
        self.read = None  # The runs, until something moves.
        self.shown = []  # Every item that the person has ever seen, stale ones too.
        self.orderly = True  # So far every run was left to a driver who lived to finish.

    def start(self, verb, *args, **options):
        process = Process(self.world)
        process.task = self.runner.get_loop().create_task(
            getattr(self.world.agent(process), verb)(*args, **options)
        )
        self.live.append(process)
        self.move(process, ())
        return process

    def move(self, process, choices, until=None):
        self.read = None
        self.do(process.move(choices, until))
        if process.task.done():
            self.live.remove(process)
            with suppress(Crash, RunBusy, DecisionError):
                process.task.result()

    def runs(self):
        self.read = self.read or self.do(self.reader.runs())[::-1]
        return self.read

    @initialize(choices=choices, until=st.sampled_from(["the end", "letting go"]), moves=moves)
    def first_approval(self, choices, until, moves):
        """Most of what can go wrong comes after one, so every example starts there."""
        self.request(True, (choices, until))
        self.decide(0, 0, moves)

    @rule(in_conversation=st.booleans(), moves=moves)
    def request(self, in_conversation, moves):
        if len(self.runs()) < 4:
            talk = self.world.name if in_conversation else None
            scope = talk or secrets.token_hex(4)  # Within which no write may repeat.
            self.carry_on(self.start("run", "Go", conversation=talk, metadata=scope), moves)

    def carry_on(self, process, moves):
        if process in self.live:
            choices, until = moves
            self.move(process, choices * 100 if until else choices, until)

    @rule(which=numbers, moves=moves)
    def step(self, which, moves):
        if self.live:
            self.carry_on(pick(self.live, which), moves)

    @rule(which=numbers, moves=moves)
    def second_driver(self, which, moves):
        if runs := self.runs():
            self.carry_on(self.start("resume", pick(runs, which).id), moves)

    @rule(which=numbers)
    def crash(self, which):
        if self.live:
            self.orderly = False
            process = pick(self.live, which)
            process.died = "killed"
            self.move(process, [0] * 100)

    @rule(which=numbers)
    def lose_the_lease(self, which):
        if self.live:
            self.orderly = False
            self.do(pick(self.live, which).lose_claims())

    @rule(which=numbers, choice=numbers, moves=moves)
    def decide(self, which, choice, moves):
        waiting = [(run.id, item) for run in self.runs() for item in run.pending]
        self.shown += [entry for entry in waiting if entry not in self.shown]
        if items := self.shown if choice % 5 == 4 else waiting:
            drive = choice % 7 != 6
            self.orderly &= drive
            self.carry_on(self.person(*pick(items, which), choice % 4 != 3, drive), moves)

    def person(self, run_id, item, agrees, drive=True):
        about, options = (run_id, item.id), {"by": "ann", "drive": drive}
        if item.kind == "handoff":
            return self.start("answer", *about, "Go on", **options)
        if item.kind == "approval":
            if agrees and self.clock.now() < item.expires_at:
                self.world.approvals[item.id] = item
            return self.start("approve" if agrees else "reject", *about, **options)
        if item.id in self.world.under_way:
            return None  # Nobody can truthfully say yet.
        return self.start("settle", *about, happened=item.id in self.world.effects, **options)

    @rule(hours=st.sampled_from([2, 25]))
    def time_passes(self, hours):
        self.clock.advance(hours=hours)

    @rule(which=numbers, moves=moves)
    def cancel(self, which, moves):
        if runs := [run for run in self.runs() if run.status != "done"]:
            self.carry_on(self.start("cancel", pick(runs, which).id, by="ann"), moves)

    @invariant()
    def all_is_well(self):
        assert not self.world.wrongs, self.world.wrongs[0]
        runs = self.runs()
        for call in (call for run in family(runs) for call in run.calls):
            if not call.child and call.outcome not in (None, "unknown"):
                assert call.took_effect == (call.id in self.world.effects), "misreported"
        if self.orderly and not self.live:
            assert "running" not in [run.status for run in runs], "stranded"
        rows = self.do(self.reader.store.find(Query(agent=self.reader.name)))[::-1]
        listed = [(row.status, row.pending) for row in rows]
        assert listed == [(run.status, run.pending) for run in runs], "misindexed"

    def every_run_can_be_brought_to_an_end(self):
        self.world.winding_up = True
        while self.live:
            self.move(self.live[0], [LOST_REPLY] * 100)
        self.all_is_well()
        # Whatever state the conversation is in, the customer may write again.
        self.start("run", "And now?", conversation=self.world.name, metadata=self.world.name)
        for _ in range(60):
            while self.live:
                self.move(self.live[0], [0] * 100)
            runs = self.runs()
            unended = [run for run in runs if run.status not in ("done", "cancelled")]
            waiting = [(run.id, item) for run in runs for item in run.pending]
            if not (unended or waiting or self.do(self.reader.due())):
                break
            if self.do(self.reader.due()):
                self.start("recover")
            elif waiting:
                self.person(*waiting[0], agrees=True)
            else:
                assert unended[0].status in ("stopped", "failed"), "stuck"
                self.start("resume", unended[0].id, limits=AMPLE)
        else:
            raise AssertionError(f"stuck: {runs}")
        for run in family(runs):
            assert run.parent is None or not run.pending, f"orphaned: {run}"
        for run in runs:
            assert (same := self.do(replay(self.reader, run.id))), same

    def teardown(self):
        try:
            if not sys.exception():
                self.every_run_can_be_brought_to_an_end()
                self.all_is_well()
        finally:
            while self.live:
                self.crash(0)
            self.clock.__exit__()
            self.runner.close()


AMPLE = Limits(steps=100, repeats=100, invalid_replies=100)


def pick(items, number):
    return items[number % len(items)]


def family(runs):
    return [member for run in runs for member in (run, *family(run.children))]


def without_backoff():
    return mock.patch.object(Driver, "pause", lambda self, _: self.attend(asyncio.sleep, 0))
