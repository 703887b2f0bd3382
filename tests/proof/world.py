"""The state machine's processes, model and services, with their own books of what happened."""

import asyncio
import secrets
from dataclasses import dataclass

from sureloop import Agent, Context, Handoff, RunBusy, ToolError, Unavailable, tool
from sureloop.errors import ModelError
from sureloop.models import Reply, Results, ToolCall, UserMessage
from sureloop.stores import open_store
from sureloop.testing import call
from sureloop.testing.mortal import MortalStore

PAY, PAY_MORE, BOOK = call("pay", n=1), call("pay", n=2), call("book", n=1)
POST, LOOK, CHILD = call("post", n=1), call("look", n=1), call("child", request="Go")
REPLIES = [
    [PAY],
    [BOOK],
    [PAY, BOOK],
    [CHILD],
    [POST],
    [POST, PAY_MORE],
    [LOOK, LOOK, PAY_MORE],
    [BOOK, LOOK, PAY, PAY],
    [ToolCall("pay", '{"n": 1, "approved": true}'), BOOK],
    [CHILD, PAY_MORE],
    [call("nothing"), PAY],
    ModelError("Down.", "model_unavailable"),
    ModelError("Too long.", "context_overflow"),
    "",
    "Done.",
]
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
class Lease:
    process: "Process"
    claim: object
    lost: bool = False

    def held(self):
        return not self.lost and self.claim.held()

    async def release(self):
        try:
            await self.process.stop("letting go")
        finally:
            await self.lose()

    async def lose(self):
        if not self.lost:
            self.lost = True
            await self.claim.release()


class Process(MortalStore):
    """One verb's view of the store. It goes from one stop to the next only when told to."""

    def __init__(self, world):
        super().__init__(world.store)
        self.task, self.stops, self.leases = None, {}, []
        self.stopped = asyncio.Event()

    async def stop(self, place=""):
        """Wait here, and return the machine's choice of what happens next."""
        self.point("")
        choice = asyncio.get_running_loop().create_future()
        self.stops[choice] = place
        self.stopped.set()
        try:
            await choice
        finally:
            del self.stops[choice]
        self.point("")
        return choice.result()

    async def move(self, choices, until=None):
        self.task.add_done_callback(lambda _: self.stopped.set())
        for choice in (*choices, None):
            while not (open_ := [stop for stop in self.stops if not stop.done()]):
                if self.task.done():
                    return
                self.stopped.clear()
                await asyncio.wait_for(self.stopped.wait(), 60)
            if until in map(self.stops.get, open_):
                return
            if choice is not None:
                open_[choice % len(open_)].set_result(choice)

    async def append(self, run_id, seq, rows, *, claim, **options):
        await self.stop()
        if claim and claim.lost:  # What a store with leases promises.
            raise RunBusy("Fenced.")
        appended = await super().append(run_id, seq, rows, claim=claim and claim.claim, **options)
        await self.stop()
        return appended

    async def claim(self, key):
        await self.stop()
        self.leases.append(lease := Lease(self, await super().claim(key)))
        return lease

    async def lose_claims(self):
        for lease in self.leases:
            await lease.lose()


class World:
    def __init__(self, store):
        self.store = open_store(store)
        self.name = secrets.token_hex(6)  # Examples share a store, and see only their own runs.
        self.approvals = {}  # By call: what the person saw, and agreed to in time.
        self.effects = {}  # By call: (conversation or run, tool, n).
        self.keys = {}  # By call.
        self.under_way = []
        self.wrongs = []
        self.winding_up = False

    def agent(self, process):
        model, tools = Model(self, process), [pay, post, book, look]
        child = Agent(f"{self.name}-child", model=model, tools=tools)
        tools = [*tools, child.as_tool("Delegate.", name="child")]
        return Agent(
            self.name, model=model, tools=tools, store=process or self.store, deps=(self, process)
        )

    def expect(self, holds, wrong):
        if not holds:  # Not raised, since the loop would take that for a tool's own fault.
            self.wrongs.append(wrong)

    async def write(self, process, name, n, ctx):
        reply = [c for c in ctx.calls if c.step == ctx.calls[-1].step]
        this = next(c for c in reply if c.tool == name and c.attempts and c.outcome is None)
        seen, what = self.approvals.get(this.id), (ctx.metadata, name, n)
        approved = seen and (seen.tool, seen.args) == (name, {"n": n})
        self.expect(approved or name == "post", "unapproved")
        self.expect(name == "book" or this.id not in self.keys, "ran twice")
        self.expect(self.keys.setdefault(this.id, ctx.key) == ctx.key, "another key")
        for earlier in reply[: reply.index(this)]:
            if earlier.tool in ("pay", "post", "book", "nothing"):
                done = (ctx.metadata, earlier.tool, earlier.args.get("n")) in self.effects.values()
                self.expect(done, "out of order")
        self.under_way.append(this.id)
        try:
            choice = await process.stop("in a write")
        finally:
            self.under_way.remove(this.id)
        takes_effect, ending = ATTEMPTS[choice % len(ATTEMPTS)]
        if takes_effect and this.id not in self.effects:
            known = what not in self.effects.values() or (seen and seen.duplicate_of)
            self.expect(known, "duplicated")
            self.effects[this.id] = what
        return ending_of(ending)


def ending_of(ending):
    if isinstance(ending, type):
        raise ending
    return ending


async def slow_permit(ctx, args):
    """A gate takes time too, and anything may happen meanwhile."""
    if process := ctx.deps[1]:  # A replay has none.
        await process.stop()
    return True


@tool(effect="write", permit=slow_permit, timeout=600)
async def pay(n: int, ctx: Context) -> str:
    """Pay."""
    world, process = ctx.deps
    return await world.write(process, "pay", n, ctx)


@tool(effect="write", approval=False, timeout=600)
async def post(n: int, ctx: Context) -> str:
    """Post, which needs no approval."""
    world, process = ctx.deps
    return await world.write(process, "post", n, ctx)


@tool(effect="idempotent", timeout=600)
async def book(n: int, ctx: Context) -> str:
    """Book, once for each key."""
    world, process = ctx.deps
    return await world.write(process, "book", n, ctx)


@tool(effect="read", timeout=600)
async def look(n: int, ctx: Context) -> str:
    """Look."""
    return ending_of(ATTEMPTS[await ctx.deps[1].stop() % len(ATTEMPTS)][1])


@dataclass
class Model:
    world: World
    process: Process

    async def reply(self, request):
        self.world.expect(is_valid(request.messages), "invalid history")
        reply = REPLIES[await self.process.stop("in the model") % len(REPLIES)]
        if self.world.winding_up or len(request.calls) > 5:
            reply = "Done."
        if isinstance(reply, ModelError):
            raise ModelError(str(reply), reply.reason)
        return Reply(reply) if isinstance(reply, str) else Reply(calls=tuple(reply))


def is_valid(messages):
    """It starts with the user, and straight after each call comes its one result."""
    asked = []
    for message in messages:
        answered = [r.call.id for r in message.results] if isinstance(message, Results) else []
        if answered != asked:
            return False
        asked = [c.id for c in message.calls] if isinstance(message, Reply) else []
    return isinstance(messages[0], UserMessage) and not asked
