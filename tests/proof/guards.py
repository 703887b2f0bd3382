"""Each guard of the core, and how to take it out, to show that the state machine notices."""

import asyncio
import secrets
from dataclasses import replace
from typing import NamedTuple

from sureloop.gate import checks, decisions, duplicates, execute, gate, versions
from sureloop.journal import call, family, index, state
from sureloop.runtime import children, conversations, driving, notifications, recovery
from sureloop.tools.schema import TypedSchema


class Guard(NamedTuple):
    wrong: str  # What the machine says once the guard is gone.
    theme: str
    seed: int  # The search starts here, where it once succeeded, and goes on if it must.
    patches: list  # Of (object, attribute, replacement).


def returning(value):
    async def function(*_, **__):
        return value

    return function


def without_check(check):
    return checks, "CHECKS", tuple(each for each in checks.CHECKS if each is not check)


def with_moves(**moves):
    return call, "MOVES", call.MOVES | {name.replace("_", " "): moves[name] for name in moves}


def unlimited(once, held_by=index._held_by):
    """The store no longer enforces once keys, which have an amount of one, or else budgets."""

    def patched(each):
        for held in held_by(each):
            yield replace(held, limit=None) if (held.limit == 1) == once else held

    return index, "_held_by", patched


def without_open_calls(store, turn, *more, whole=conversations.exchange_of, **options):
    return whole(store, replace(turn, calls=[c for c in turn.calls if c.outcome]), *more, **options)


def shared_values(schema, given, record, restore=TypedSchema.restore, last=[None, None]):  # noqa: B006
    if last[0] is not given:
        last[:] = given, restore(schema, given, record)
    return last[1]


def own_lock(self, set_up=gate.Gate.__post_init__):
    set_up(self)
    self.lock = asyncio.Lock()


async def only_started(gate, write, *more, find=duplicates._in_other_runs, **options):
    found = await find(gate, write, *more, **options)
    return [each for each in found if write.call.stage != "ready" or each.call.attempts]


async def ignoring_errors(function, *args):
    await asyncio.gather(function(*args), return_exceptions=True)


def only_if_running(run):
    return 0 if run.status == "running" else None


def only_once_deferred(each, keys, row=index.call_row):
    return row(each, keys) if each.suspended else replace(row(each, keys), keys=())


async def cancel_alone(journal, by):
    await journal.append(family.ev.Cancelled(by=by))


GUARDS = {
    "a write is never retried": Guard(
        "ran twice",
        "writes",
        1,
        [
            with_moves(retry_a_write=call.MOVES["retry"]),
            (execute.Execution, "may_retry", lambda self: True),
        ],
    ),
    "a failed write is in doubt": Guard(
        "misreported", "writes", 1, [(execute.Execution, "in_doubt", lambda *_: False)]
    ),
    "approval": Guard("unapproved", "writes", 0, [without_check(checks.approved)]),
    "approvals expire": Guard(
        "ran though expired|unapproved",
        "writes",
        29,
        [(call.CallState, "expired", lambda *_: False)],
    ),
    "each function gets its own values": Guard(
        "ran with values that nobody saw", "writes", 0, [(TypedSchema, "restore", shared_values)]
    ),
    "writes keep their order": Guard(
        "out of order", "writes", 0, [(state.State, "blocked", lambda *_: False)]
    ),
    "each call has its result": Guard(
        "invalid history", "writes", 2, [(conversations, "exchange_of", without_open_calls)]
    ),
    "a driver looks again after letting go": Guard(
        "stranded", "writes", 22, [(driving, "_decided_meanwhile", returning(None))]
    ),
    "older code leaves a call alone": Guard(
        "destroyed a call", "writes", 11, [(versions, "missing_code", lambda *_: None)]
    ),
    "duplicates": Guard("duplicated", "repeats", 0, [(duplicates, "in_family", returning(None))]),
    "the newer of two simultaneous duplicates is marked": Guard(
        "duplicated across runs", "one payment", 0, [(duplicates, "_in_other_runs", only_started)]
    ),
    "a repeat after its opposite is kept": Guard(
        "dropped a needed write", "repeats", 0, [(duplicates, "_nothing_between", lambda *_: True)]
    ),
    "a parent is told what its child changed": Guard(
        "misreported a child",
        "repeats",
        3,
        [(children, "_changes", returning("It changed nothing."))],
    ),
    "a deleted id is refused": Guard(
        "revived", "repeats", 0, [(index, "deleted_key", lambda _: secrets.token_hex(16))]
    ),
    "an interrupted run stays stopped": Guard(
        "ran after a stop", "repeats", 16, [(state.State, "interrupted", False)]
    ),
    "a quorum is of different people": Guard(
        "too few approvals", "controls", 5, [(call, "person", str), (decisions, "person", str)]
    ),
    "the approver check": Guard(
        "too few approvals", "controls", 0, [(decisions, "check_approver", returning(None))]
    ),
    "an edit gets a new id": Guard(
        "too few approvals", "controls", 3, [(decisions, "new_call_id", lambda: None)]
    ),
    "the once check": Guard("key used twice", "controls", 0, [without_check(checks.only_once)]),
    "the store reserves a once key": Guard("key used twice", "controls", 7, [unlimited(once=True)]),
    "the budget check": Guard("over budget", "controls", 3, [without_check(checks.within_budgets)]),
    "the store reserves a budget": Guard("over budget", "budgets", 12, [unlimited(once=False)]),
    "untrusted text": Guard(
        "unapproved after untrusted", "untrusted", 1, [(gate.Gate, "untrusted", returning(False))]
    ),
    "untrusted text reaches relatives": Guard(
        "unapproved after untrusted",
        "untrusted",
        7,
        [(index.Keys, "untrusted", lambda _: secrets.token_hex(16))],
    ),
    "a standing approval keeps to its conversation": Guard(
        "unapproved", "untrusted", 0, [(index.Keys, "standing", lambda self, *_: self.root.agent)]
    ),
    "a failed notification is repeated": Guard(
        "never notified", "untrusted", 2, [(notifications, "invoke", ignoring_errors)]
    ),
    "a steer withdraws calls": Guard(
        "ran after a steer", "waits", 0, [(state.State, "_withdraw", lambda *_: [])]
    ),
    "a steer reaches children": Guard(
        "ran after a steer", "helpers", 2, [(family, "_steer_once", returning(None))]
    ),
    "a cancel reaches children": Guard(
        "ran after a cancel|orphaned|lost a wake-up|never at rest",
        "helpers",
        14,
        [(family, "cancel_tree", cancel_alone)],
    ),
    "a wait that runs out is due": Guard(
        "lost a wake-up",
        "waits",
        16,
        [(index, "due_at", only_if_running), (recovery, "due_at", only_if_running)],
    ),
    "a child tells its parent": Guard(
        "lost a wake-up|stranded|never at rest",
        "waits",
        3,
        [(family, "tell_parents", returning(None))],
    ),
    "an early callback finds its call": Guard(
        "lost a callback", "waits", 1, [(index, "call_row", only_once_deferred)]
    ),
    "a late effect comes before a person": Guard(
        "hid a dispute", "waits", 1, [with_moves(take_effect_after_all=({"closed"}, "took_effect"))]
    ),
    "children at once take turns at the gate": Guard(
        "duplicated",
        "helpers",
        9,
        [(gate.Gate, "__post_init__", own_lock)],
    ),
}
