"""What is committed together with a run's events, all of it computed from the run's state.

The summary serves lists of runs. The index of calls serves `Agent.calls`, callbacks, standing
approvals, and finding duplicates in other runs. Reservations serve the rules that must hold however
many processes race: the store refuses a commit that would use a `once` key twice or pass a budget.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from sureloop import clock
from sureloop import events as ev
from sureloop.calls import Call
from sureloop.codec import from_stored, to_stored
from sureloop.files import File
from sureloop.journal.call import UNSTARTED, CallState
from sureloop.journal.state import State
from sureloop.stores import LISTED_PENDING, CallRow, Changes, Reservation, Summary, deleted_key
from sureloop.text import as_text, digest, dumps, loads

ONE, NOTHING = Decimal(1), Decimal(0)
FIRST_NOTICE_RETRY_SECONDS = 5
LONGEST_NOTICE_RETRY_SECONDS = 900


class WriteKeys(NamedTuple):
    """The hashes by which a write is found from related runs, and from any run of its user."""

    family: str
    user: str


class Keys:
    """The hashes under which things are indexed and reserved, for the runs of one tree."""

    def __init__(self, root: ev.Started) -> None:
        self.root = root
        self._writes: dict[str, WriteKeys] = {}

    def _in_family(self, *parts: str) -> str:
        """A key that is shared by a conversation with all its child runs, or else by the tree."""
        root = self.root
        family = ("conversation", root.conversation) if root.conversation else root.run_id
        return digest(root.sandbox, root.agent, root.user, family, *parts)

    def of_write(self, fingerprint: str) -> WriteKeys:
        if fingerprint not in self._writes:
            root = self.root
            of_user = digest(root.sandbox, root.agent, root.user, fingerprint)
            self._writes[fingerprint] = WriteKeys(self._in_family("write", fingerprint), of_user)
        return self._writes[fingerprint]

    def untrusted(self) -> str:
        return self._in_family("untrusted")

    def standing(self, agent: str, tool: str) -> str:
        return self._in_family("standing", agent, tool)


class Indexer:
    """Works out what goes into each commit of one run. After a failed commit it is out of date."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._unlisted: dict[CallState, None] = {}  # See `is_looked_up`.
        self._listed_as: object = None

    def new_summary(self) -> Summary | None:
        """None while the run is running, unless what people see of it in lists has changed."""
        before, self._listed_as = self._listed_as, self._listing()
        unchanged = self._state.status == "running" and before == self._listed_as
        return None if unchanged else summarize(self._state)

    def changes(
        self,
        events: Sequence[ev.Event],
        calls: Iterable[CallState],
        files: Sequence[File],
        keys: Keys,
    ) -> Changes:
        """What to commit with these events, which have changed these calls."""
        due, held = self._take_in(calls)
        rows = [call_row(call, keys) for call in due]
        reservations = event_reservations(events, keys) + held
        return Changes(rows, reservations, files, search_text(events))

    def count_as_indexed(self, calls: Iterable[CallState]) -> None:
        """Note calls whose changes have been committed already, perhaps by another process."""
        if self._state.events:
            self._take_in(calls)
            self._listed_as = self._listing()

    def _take_in(self, calls: Iterable[CallState]) -> tuple[list[CallState], list[Reservation]]:
        """Note changed calls. Give those whose rows are due now, and what they take or free."""
        due, reservations = [], []
        for call in dict.fromkeys(calls):
            reservations += call_reservations(call)
            if is_looked_up(call):
                self._unlisted.pop(call, None)
                due.append(call)
            else:
                self._unlisted[call] = None
        if self._state.status != "running":
            due += self._unlisted
            self._unlisted = {}
        return due, reservations

    def _listing(self) -> object:
        state = self._state
        return state.status, state.pending, len(state.notified), len(state.failed_notices)


def ref_key(sandbox: str | None, ref: str) -> str:
    return digest(sandbox, "ref", ref)


def notice_key(item: ev.Pending) -> str:
    """One call can wait several times, and a person is told each time."""
    return f"{item.id} {item.since}"


def unnotified(state: State) -> Iterator[ev.Pending]:
    return (p for p in state.pending if p.needs_person and notice_key(p) not in state.notified)


def summarize(state: State) -> Summary:
    started, pending = state.started, state.pending
    return Summary(
        id=started.run_id,
        agent=started.agent,
        user=started.user,
        conversation=started.conversation,
        parent=started.parent,
        text=started.text[:200],
        status=state.status,
        reason=state.reason,
        pending=pending[:LISTED_PENDING],
        created=started.at,
        updated=state.events[-1].at,
        due=due_at(state),
        seq=len(state.events),
        steps=state.steps,
        seconds=state.seconds,
        usage=state.usage,
        outcomes=state.outcomes,
        waiting=sum(item.needs_person for item in pending),
        notify=notice_due_at(state),
        changed=state.changed_something,
        sandbox=started.sandbox,
    )


def due_at(state: State) -> float | None:
    """From when a driver could take the run further."""
    if state.status == "cancelled":  # The cancel may not have reached every child yet.
        children = (call.delegated and call.delegated.status for call in state.delegations)
        return None if set(children) <= {"done", "cancelled"} else 0
    if state.status == "running":
        return 0
    times = [item.expires_at for item in state.pending if item.expires_at]
    return min(times) if times and not state.interrupted else None


def notice_due_at(state: State) -> float | None:
    """From when `on_pending` should be called for the run."""
    if not any(unnotified(state)):
        return None
    if not (failures := state.failed_notices):
        return 0
    longest = LONGEST_NOTICE_RETRY_SECONDS
    return failures[-1].at + clock.backoff(
        len(failures) - 1, FIRST_NOTICE_RETRY_SECONDS, longest, 0
    )


class IndexedCall(NamedTuple):
    """A call, with what the duplicate check needs to know of it."""

    call: Call
    exact: bool | None = None
    arguments: str = ""  # A hash of the arguments as they were given, if `exact` is not known.
    expires_at: float | None = None
    duplicate_of: str | None = None

    @staticmethod
    def of(call: CallState) -> "IndexedCall":
        if not (admitted := call.admitted):
            return IndexedCall(call.view())
        exact = admitted.exact
        arguments = digest(call.arguments) if admitted.fingerprints and exact is None else ""
        return IndexedCall(call.view(), exact, arguments, call.expires_at, admitted.duplicate_of)

    def encode(self) -> str:
        checks = self.exact, self.arguments, self.expires_at, self.duplicate_of
        return f'{to_stored(self.call)[:-1]},"checks":{dumps(checks).decode()}}}'

    @staticmethod
    def decode(data: str) -> "IndexedCall":
        fields = loads(data)
        checks = fields.pop("checks")
        return IndexedCall(from_stored(Call, fields), *checks)


def is_looked_up(call: CallState) -> bool:
    """Whether other runs or callbacks may look for the call, so that its row must be current.

    Other rows serve only lists. They wait for the commit with which the run ends or waits, which
    keeps a step of plain reads cheap.
    """
    if call.effect == "read":
        return _takes_callbacks(call) or _approved_always(call)
    return call.admitted is not None


def _takes_callbacks(call: CallState) -> bool:
    return bool(call.suspended or (call.first_attempt and call.first_attempt.keyed))


def _approved_always(call: CallState) -> bool:
    return any(each.always for each in call.decisions)


def call_row(call: CallState, keys: Keys) -> CallRow:
    admitted, started = call.admitted, call.started
    lookups: list[str] = []
    if admitted and call.may_take_effect:
        for fingerprint in admitted.fingerprints or ():
            lookups += keys.of_write(fingerprint)
    if _approved_always(call):
        lookups.append(keys.standing(started.agent, call.tool))
    if admitted and _takes_callbacks(call):
        refs = admitted.key, call.suspended and call.suspended.ref
        lookups += [ref_key(started.sandbox, ref) for ref in refs if ref]
    people = [each.by for each in call.decisions]
    people += [admitted.standing_by] if admitted and admitted.standing_by else []
    people += [call.edit.by] if call.edit and call.edit.by else []
    return CallRow(
        id=call.id,
        run_id=started.run_id,
        root=keys.root.run_id,
        agent=started.agent,
        root_agent=keys.root.agent,
        user=started.user,
        sandbox=started.sandbox,
        tool=call.tool,
        at=call.at,
        outcome=call.outcome,
        by=tuple(dict.fromkeys(people)),
        keys=tuple(dict.fromkeys(lookups)),
        data=IndexedCall.of(call).encode(),
    )


def call_reservations(call: CallState) -> list[Reservation]:
    """Bring `call.reserved` up to date with its stage, and return the changes."""
    admitted, attempt = call.admitted, call.first_attempt
    if not (call.reserved or (admitted and admitted.once) or (attempt and attempt.charges)):
        return []
    old, new = call.reserved, {each.key: each for each in _held_by(call)}
    call.reserved = new
    freed = [replace(old[key], amount=NOTHING, limit=None) for key in old.keys() - new.keys()]
    taken = [new[k] for k in new if k not in old or old[k].expires != new[k].expires]
    return freed + taken


def _held_by(call: CallState) -> Iterator[Reservation]:
    admitted, attempt = call.admitted, call.first_attempt
    spent_by_a_read = call.effect == "read" and attempt
    if not (admitted and (call.may_take_effect or spent_by_a_read)):
        return
    # What may have happened already is recorded whether or not it fits under the limit.
    checked = call.stage in (*UNSTARTED, "started", "delegated")
    if admitted.once:
        # An approval that expires frees the key even if no process is there to notice.
        expires = call.expires_at if call.stage in UNSTARTED else None
        at = attempt.at if attempt else admitted.at
        yield Reservation(admitted.once, call.id, ONE, at, ONE if checked else None, expires)
    if attempt:
        for charge in attempt.charges or ():
            amount, limit = Decimal(charge.amount), Decimal(charge.limit) if checked else None
            expires = attempt.at + charge.seconds
            yield Reservation(charge.key, call.id, amount, attempt.at, limit, expires)


def event_reservations(events: Sequence[ev.Event], keys: Keys) -> list[Reservation]:
    """What these events of one run tell the runs that come after it. They outlast a delete."""
    made = []
    for event in events:
        if isinstance(event, ev.Started):  # This takes nothing, and fails if the id was deleted.
            made.append(Reservation(deleted_key(event.run_id), "", NOTHING, event.at, NOTHING))
        if isinstance(event, (ev.Started, ev.Attempted)) and event.untrusted:
            made.append(Reservation(keys.untrusted(), digest(event.run_id), ONE, event.at))
    return made


def search_text(events: Sequence[ev.Event]) -> str | None:
    """The words of the user and the answer, by which search finds a run."""
    texts = []
    for event in events:
        if isinstance(event, (ev.Started, ev.Steered)):
            texts.append(event.text)
        elif isinstance(event, ev.Answered) and (output := event.output) is not None:
            texts.append(as_text(output))
    return "\n".join(texts) or None
