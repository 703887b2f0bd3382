"""The steps of the state machine that users, approvers and services take."""

import json
import secrets
from contextlib import aclosing
from functools import partial

from proof.application import THEMES, writes_in

from sureloop import DecisionError, Limits, Run, UsageError
from sureloop.errors import UnknownRef

MOST_RUNS = 4
PEOPLE = ["ann", "ann", "bob", "Bob", "eve"]
PLACES = ["in a write", "letting go", "in the model", "after a commit", "in a notification"]
PLACES += ["before Attempted", "before Admitted", "before Decided", "before Delegated"]


class People:
    """A part of `Machine`. Each step returns something false if it cannot be taken now."""

    # What users do.

    def request(self, streamed=False):
        if len(self.runs()) >= MOST_RUNS:
            return False
        talk, run_id = self.world.name if self.chance(0.5) else None, secrets.token_hex(6)
        options = {"run_id": run_id, "conversation": talk, "metadata": talk or run_id}
        options["limits"] = self.any_of([None] * 6 + [Limits(steps=2), Limits(tokens=3)])
        if streamed or self.chance(0.2):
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
        self.streams = [(process, task) for process, task in self.streams if not task.done()]
        if not self.streams and self.hold(partial(self.request, streamed=True)):
            self.move(self.last, self.some_choices(60), self.any_of(PLACES))
        if not self.streams:
            return False
        process, task = self.streams.pop()
        task.cancel()
        self.orderly = False  # It may leave with a decision in its hands, for `recover` to find.
        self.scheduler.run_until_idle()
        return self.carry_on(process)

    def steer(self):
        if not (run := self.any_of([run for run in self.unended() if not run.direct])):
            return False
        text, drive = f"No, {secrets.token_hex(4)}.", not self.upset(0.3)
        self.orderly &= drive

        async def steer(agent):
            await agent.steer(run.id, text, by="ann", drive=drive)
            self.world.steer_returned(run.id, text)

        return self.carry_on(self.start(steer))

    def cancel(self):
        run = self.any_of(self.unended())
        if as_child := bool(run and run.children and self.upset(0.6)):
            run = self.any_of(run.children)

        async def cancel(agent):
            if (await agent.cancel(run.id, by="ann")).status == "cancelled":
                self.world.cancelled.add(run.id)

        return run and self.carry_on(self.start(cancel, as_child=as_child))

    def delete(self):
        run = self.any_of([run for run in self.runs() if run.status in ("done", "cancelled")])

        async def delete_and_deliver_again(agent):
            await agent.delete(run.id)
            self.world.deleted.add(run.id)
            self.world.changed[run.id] = True
            await agent.run("Go", run_id=run.id, metadata=run.metadata)

        return run and self.carry_on(self.start(delete_and_deliver_again, refusals=[UsageError]))

    # What approvers and services do.

    def decide(self, entry=None):
        self.shown += [entry for entry in self.waiting() if entry not in self.shown]
        if not (items := self.shown if self.chance(0.2) else self.waiting()):
            return False
        run_id, item = entry or self.any_of(items)
        as_child, drive = item.run_id != run_id and self.upset(0.5), not self.upset(0.2)
        self.orderly &= drive
        act = self.person(item.run_id if as_child else run_id, item, self.any_of(PEOPLE), drive)
        return act and self.carry_on(self.start(act, as_child=as_child))

    def approve_all(self):
        run, by = self.any_of(self.unended()), self.any_of(PEOPLE)
        items = [p for p in run.pending if p.kind == "approval" and not p.expired] if run else []
        for item in items:
            self.world.approvals[item.call].append((by, item.args, item))
        ids = [item.id for item in items]
        return ids and self.carry_on(self.start(lambda agent: agent.approve(run.id, ids, by=by)))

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
            options["args"] = {"n": self.any_of([1, 4, 5, 5, 6])}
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
