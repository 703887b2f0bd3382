"""What really happened in the state machine, kept apart from the journal.

The services, the model and the people report here, and each report is held against what the
people had agreed to. Commits are used only to learn which call is which, and when it started.
"""

import secrets
from collections import defaultdict
from dataclasses import dataclass, field

from sureloop import Deferred, Handoff, ToolError, Unavailable
from sureloop.stores import open_store

DAY, BUDGET = 86_400, 5
ASKS = ("pay", "book", "wire", "mail")  # The others need approval only after untrusted text.
WRITES = (*ASKS, "post", "lock", "unlock", "send")
# Whether the effect happens, and what the tool then returns or raises.
ATTEMPTS = [
    (True, "ok"),
    (True, TimeoutError),
    (True, RuntimeError),
    (True, 404),
    (False, TimeoutError),
    (False, Unavailable),
    (False, ToolError),
    (False, Handoff),
    (True, "ok"),
    (True, "ok"),
]
LOST_REPLY = ATTEMPTS.index((True, TimeoutError))


@dataclass
class Proposal:
    """What the model had read when it wrote a reply."""

    steers: set
    untrusted: bool
    root: str = ""
    agent: str = ""


@dataclass
class Write:
    call: str
    scope: str  # Its conversation or run, within which no write may repeat unasked.
    tool: str
    args: dict
    key: str
    root: str
    at: float
    known_duplicate: bool
    guarded: bool  # False if code that has no once key and no budget admitted it.
    succeeded: bool | None = None  # Of a deferred write, once its service has decided.


@dataclass
class World:
    store: object
    theme: str
    name: str = field(default_factory=lambda: secrets.token_hex(6))  # Examples share a store.

    def __post_init__(self):
        self.store = open_store(self.store)
        self.replies, self.proposals, self.starts, self.attempts = [], {}, {}, {}
        self.approvals = defaultdict(list)  # By call: who agreed to what, and what they saw.
        self.standing = set()  # Of (scope, agent).
        self.rejected, self.cancelled, self.stopped, self.deleted = set(), set(), set(), set()
        self.steers = defaultdict(set)  # By run, those that must hold for it.
        self.writes, self.effects, self.jobs = {}, {}, {}  # Each is a Write, by call.
        self.delivered = set()  # The calls whose callback was acknowledged.
        self.misjudged = set()  # A person said that these had not happened, too soon.
        self.notified = set()
        self.changed = {}  # The ids of the runs that the machine must read again, in order.
        self.under_way, self.wrongs = [], []
        self.winding_up = False

    def expect(self, holds, wrong):
        if not holds:  # It is not raised, since the loop would take that for a tool's own fault.
            self.wrongs.append(wrong)

    def root_of(self, run_id):
        parent = self.starts[run_id].parent
        return self.root_of(parent) if parent else run_id

    def committed(self, event):
        if event.type == "Started":
            self.expect(event.run_id not in self.starts, "revived")
            self.starts[event.run_id] = event
        started, root = self.starts[event.run_id], self.root_of(event.run_id)
        self.changed[root] = True
        if event.type == "Proposed" and not event.by:
            self.proposals[event.call] = Proposal(set(), False, root, started.agent)
        elif event.type == "Replied":
            read = self.replies[int(event.reply.model)]
            steers = self.proposals[started.parent_call].steers if started.parent else read.steers
            for call in event.reply.calls:
                self.proposals[call.id] = Proposal(steers, read.untrusted, root, started.agent)
        elif event.type == "Resumed":
            self.expect(root not in self.stopped, "ran after a stop")
        elif event.type == "Steered":
            self.steers[event.run_id].add(event.text)
        elif event.type == "Attempted" and event.tool in WRITES:
            self.expect(not {root, event.run_id} & self.cancelled, "ran after a cancel")
            if self.attempts.setdefault(event.call, event.at) == event.at:
                heard = self.proposals[event.call].steers
                self.expect(self.steers[event.run_id] <= heard, "ran after a steer")

    def steer_returned(self, root, text):
        """A steer reaches a child a moment after its own commit, and before the verb returns."""
        for run_id in self.starts:
            if self.root_of(run_id) == root:
                self.steers[run_id].add(text)

    # The services.

    async def write(self, process, tool, args, ctx):
        reply = [c for c in ctx.calls if c.step == ctx.calls[-1].step]
        started = (c for c in reply if c.tool == tool and c.attempts and c.outcome is None)
        this = next(c for c in started if not c.waiting)
        seen = [item for _, _, item in self.approvals[this.id]]
        write = Write(
            *(this.id, ctx.metadata, tool, args, ctx.key, self.root_of(ctx.run_id)),
            at=self.attempts[this.id],
            known_duplicate=any(item.duplicate_of for item in seen),
            guarded=not any(item.summary == "old" for item in seen),
        )
        self.expect(tool == "book" or this.id not in self.writes, "ran twice")
        self.expect(self.writes.setdefault(this.id, write).key == ctx.key, "another key")
        self.check_approvals(write)
        self.check_order(write, reply[: reply.index(this)])
        if deferred := tool == "send" or args.get("invoice") == "B":
            self.jobs[this.id] = write
        self.under_way.append(this.id)
        try:
            choice = await process.stop("in a write")
        finally:
            self.under_way.remove(this.id)
        if deferred:  # The service has the job, though its answer may be lost.
            raise TimeoutError if choice % 5 == 4 else Deferred(this.id, seconds=3 * 3600)
        takes_effect, ending = ATTEMPTS[choice % len(ATTEMPTS)]
        if takes_effect:
            self.take_effect(write)
        return ending_of(ending)

    def check_approvals(self, write):
        proposal, approvals = self.proposals[write.call], self.approvals[write.call]
        self.expect(write.call not in self.rejected, "ran though rejected")
        if not (write.tool in ASKS or proposal.untrusted):
            return
        standing = write.tool == "mail" and (write.scope, proposal.agent) in self.standing
        if standing and not proposal.untrusted:
            return
        self.expect(
            approvals, "unapproved after untrusted text" * proposal.untrusted or "unapproved"
        )
        people = {by.lower() for by, args, _ in approvals if args == write.args}
        self.expect(people, "ran with values that nobody saw")
        if write.tool == "wire":
            people -= {"eve"} if write.guarded else set()
            self.expect(len(people) >= quorum_for(write.args["n"]), "too few approvals")
        self.expect(any(write.at < item.expires_at for *_, item in approvals), "ran though expired")

    def check_order(self, write, earlier):
        effects = [each for each in self.effects.values() if each.scope == write.scope]
        for call in earlier:
            independent = call.tool == write.tool == "mail"
            if call.tool in (*WRITES, "nothing") and not independent:
                done = [
                    each for each in effects if (each.tool, each.args) == (call.tool, call.args)
                ]
                self.expect(done, "out of order")
        switches = ("lock", "unlock")
        if asked := [call.tool for call in earlier if call.tool in switches]:
            real = [each.tool for each in effects if each.tool in switches]
            self.expect(real[-1:] == asked[-1:], "dropped a needed write")

    def take_effect(self, write):
        if write.call in self.effects:
            return
        counted = [e for e in (*self.effects.values(), write) if e.call not in self.misjudged]
        self.effects[write.call] = write
        if write.call in self.misjudged:
            return
        for other in counted[:-1]:
            same = (other.tool, other.args) == (write.tool, write.args)
            if same and not (
                other.root in self.deleted or write.known_duplicate or other.known_duplicate
            ):
                self.expect(other.scope != write.scope, "duplicated")
                recent = abs(write.at - other.at) < DAY
                self.expect(
                    not (recent and write.tool in ("pay", "book")), "duplicated across runs"
                )
        wires = [each for each in counted if each.tool == "wire" and each.guarded]
        self.expect(len({each.args["invoice"] for each in wires}) == len(wires), "key used twice")
        for last in wires:
            spent = sum(each.args["n"] for each in wires if 0 <= last.at - each.at < DAY)
            self.expect(spent <= BUDGET, "over budget")

    def finish_job(self, job, succeeds):
        """The service decides once, however often it calls back."""
        if job.succeeded is None:
            job.succeeded = succeeds
            if succeeds:
                self.take_effect(job)


def quorum_for(n):
    return 2 if n > 3 else 1


def ending_of(ending):
    if isinstance(ending, type):
        raise ending
    return ending
