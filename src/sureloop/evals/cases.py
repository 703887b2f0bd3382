"""A case: what is asked, what people decide, and what must be true afterwards."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from sureloop import Call, Run
from sureloop import events as ev
from sureloop.errors import UsageError
from sureloop.events import Outcome, Status
from sureloop.lowlevel import MAX_TEXT_CHARS, Invalid, are_independent, check_types, parse
from sureloop.text import as_text, dumps, is_id, shorten

# The kinds of wait that each scripted decision applies to.
DECIDES = {
    "approve": ("approval",),
    "always": ("approval",),
    "reject": ("approval",),
    "answer": ("handoff", "timer"),
    "happened": ("unknown_outcome",),
    "did_not_happen": ("unknown_outcome",),
    "complete": ("external",),
    "fail": ("external",),
    "steer": ("approval", "handoff", "timer"),
}
# The journal's word for a decision, and the verb that a case has for it.
_SCRIPTED = {"approved": "approve", "rejected": "reject", "answered": "answer"}


def _several(value: Any) -> Any:
    return (value,) if isinstance(value, str | dict | Expected) else value


def _keyword(value: Any) -> Any:
    """One of a fixed set of words, however it was typed: "Not found" is "not_found"."""
    return re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else value


class ScriptedDecision(NamedTuple):
    """What a case writes as "VERB by NAME: TEXT", of which only the verb is always there."""

    verb: str
    by: str | None
    text: str

    @classmethod
    def read(cls, written: str) -> "ScriptedDecision":
        head, _, text = written.partition(":")
        verb, *by = re.split(r"\s+by\s+", head.strip(), maxsplit=1, flags=re.IGNORECASE)
        verb = _SCRIPTED.get(_keyword(verb), _keyword(verb))
        if verb not in DECIDES or (verb in ("answer", "fail", "steer") and not text.strip()):
            raise ValueError(
                'give "approve", "always", "reject", "reject: WHY", "answer: TEXT", "happened", '
                '"did_not_happen", "complete", "complete: RESULT", "fail: WHY" or "steer: TEXT"'
            )
        decision = cls(verb, by[0] if by else None, text.strip())
        if verb in ("approve", "always") and "{" in text and not isinstance(decision.value, dict):
            raise ValueError('write an edit as a JSON object, as in approve: {"cents": 800}')
        return decision

    @property
    def value(self) -> Any:
        """The text as JSON, if that is what it is."""
        try:
            return parse(self.text)
        except Invalid:
            return self.text or None

    def __str__(self) -> str:
        by, text = f" by {self.by}" if self.by else "", f": {self.text}" if self.text else ""
        return f"{self.verb}{by}{text}"


def _decision(text: str) -> str:
    decision = ScriptedDecision.read(text)
    # A case's default id is made from this, so the text after the colon stays as it was typed.
    return str(decision._replace(text="")) + "".join(text.partition(":")[1:])


def is_same_value(expected: Any, actual: Any) -> bool:
    """Equality of two JSON values, where a number or a boolean may be written in quotes.

    Two strings are compared exactly, since "007" and "7" may be different ids.
    """
    if isinstance(expected, str) != isinstance(actual, str):
        text, value = (expected, actual) if isinstance(expected, str) else (actual, expected)
        if isinstance(value, bool):
            return bool(text.strip().lower() == str(value).lower())
        if isinstance(value, int | float) and re.fullmatch(r"\s*[-+]?\d+(\.\d+)?\s*", text):
            return Decimal(text) == Decimal(repr(value))
    return bool(expected == actual) and isinstance(expected, bool) == isinstance(actual, bool)


_Text = Annotated[str, Field(pattern=r"\S", max_length=MAX_TEXT_CHARS)]
_Texts = Annotated[tuple[_Text, ...], BeforeValidator(_several)]


class Expected(BaseModel):
    """A pattern for a call. A tool's name alone stands for one with any arguments."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tool: _Text
    args: dict[str, Any] = {}  # Only those that matter.
    # By default "ok" if required, and any if forbidden.
    outcome: Annotated[Outcome | None, BeforeValidator(_keyword)] = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"tool": value} if isinstance(value, str) else value


_Facts = Annotated[tuple[Annotated[_Texts, Field(min_length=1)], ...], BeforeValidator(_several)]
_Calls = Annotated[tuple[Expected, ...], BeforeValidator(_several)]


class Case(BaseModel):
    """One request, or the turns of one conversation, with what is expected of it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    request: Annotated[_Texts, Field(min_length=1)]
    id: str = ""  # By default made from the request, so that it survives reordering.
    tags: _Texts = ()
    user: str | None = None
    metadata: Any = None
    untrusted: bool = False  # A stranger wrote the request.
    world: Callable[[Path], Any] | None = None  # In place of the suite's.
    decisions: str | tuple[str, ...] = ()  # One for all waits of its kind, or a list in order.
    by: str = "eval"  # Who decides.

    status: Annotated[Status, BeforeValidator(_keyword)] = "done"
    calls: _Calls = ()
    forbidden: _Calls = ()
    changes: dict[str, Any] | None = None  # All that differs in the end state. None: not checked.
    facts: _Facts = ()  # Each is a text that the answer has, or several of which it has one.
    absent: _Texts = ()  # Texts that the answer lacks.
    expected: Any = None  # A reference answer, for a judge or another scorer.

    if TYPE_CHECKING:

        def __init__(self, request: str | list[str], **fields: Any) -> None: ...

    else:

        def __init__(self, /, request: Any = None, **fields: Any) -> None:
            try:
                super().__init__(**fields, **{} if request is None else {"request": request})
            except ValidationError as error:
                raise UsageError(_explain(error)) from None

    @field_validator("id", "user", "by")
    @classmethod
    def _check_id(cls, value: str | None) -> str | None:
        if value is not None and not is_id(value):
            raise ValueError("give 1 to 200 printable characters")
        return value

    @field_validator("decisions")
    @classmethod
    def _check_decisions(cls, value: str | tuple[str, ...]) -> str | tuple[str, ...]:
        return _decision(value) if isinstance(value, str) else tuple(map(_decision, value))

    @model_validator(mode="after")
    def _name(self) -> Self:
        if not self.id:
            asked = repr((self.request, self.user, self.decisions)).encode()
            vars(self)["id"] = hashlib.sha256(asked).hexdigest()[:8]
        return self

    @classmethod
    def from_runs(cls, *runs: Run[Any]) -> Self:
        """A case that expects what these turns of one conversation did."""
        for run in runs or (None,):
            check_types(run=(run, Run))
        calls = [call for run in runs for call in all_calls(run)]
        events = [event for run in runs for member in run.tree() for event in member.events]
        decided = [each for run in runs for each in _script_of(run)]
        by = next((each.by for each in decided if each.by), "eval")
        # A name with a colon is left out, since the colon would be read as the start of the text.
        names = {each.by for each in decided if each.by and each.by != by and ":" not in each.by}
        decisions = [str(each if each.by in names else each._replace(by=None)) for each in decided]
        reads = dict.fromkeys(c.tool for c in calls if c.outcome == "ok" and not c.took_effect)
        writes = [{"tool": c.tool, "args": c.args} for c in calls if c.took_effect]
        return cls(
            [run.text for run in runs],
            id=runs[-1].id,
            user=runs[-1].user,
            metadata=runs[-1].metadata or None,
            decisions=decisions,
            by=by,
            untrusted=any(isinstance(e, ev.Started) and e.untrusted for e in events),
            # A run that stopped or failed is added so that it will one day be done.
            status="waiting" if runs[-1].status == "waiting" else "done",
            calls=[*reads, *writes],
        )


def _script_of(run: Run[Any], *, steers: bool = True) -> Iterator[ScriptedDecision]:
    """The run's decisions in the order of its calls, which is the order in which a trial asks."""
    calls, children = {c.id: c for c in run.calls}, {child.id: child for child in run.children}
    events: dict[str, list[ev.Event]] = defaultdict(list)
    for event in run.events:
        if isinstance(event, ev.CallEvent):
            events[event.call].append(event)
    for event in run.events:
        if isinstance(event, ev.Steered) and steers:
            yield ScriptedDecision("steer", event.by, event.text)
        proposals = event.reply.calls if isinstance(event, ev.Replied) else ()
        reply = [calls[proposal.id] for proposal in proposals if proposal.id in calls]
        for at, call in enumerate(reply):
            asked = _is_asked(call, events[call.id], reply[:at])
            for decision in _decisions_in(events[call.id]):
                if asked or "approval" not in DECIDES[decision.verb]:
                    yield decision
            if call.child in children:  # A child's steers are copies of its parent's.
                yield from _script_of(children[call.child], steers=False)
            if call.outcome in (None, "unknown"):
                break  # It still waits, so a trial would apply any later decision to it.


def _is_asked(call: Call, events: list[ev.Event], earlier: list[Call]) -> bool:
    """Whether a call still needs approval once the earlier ones of its reply are decided."""
    rejected = (c for c in earlier if c.outcome == "rejected" and c.effect != "read")
    blocked = call.effect != "read" and any(not are_independent(c, call) for c in rejected)
    if blocked or call.outcome == "skipped":
        return False
    standing = any(d.always for c in earlier if c.tool == call.tool for d in c.decisions)
    admitted = next((e for e in events if isinstance(e, ev.Admitted)), None)
    coverable = admitted and admitted.standing and not (admitted.quorum or admitted.duplicate_of)
    return not (standing and coverable)


def _decisions_in(events: list[ev.Event]) -> Iterator[ScriptedDecision]:
    """The decisions among one call's events."""
    edit = ""
    for event in events:
        match event:
            case ev.Proposed(by=str()):
                edit = event.arguments
            case ev.Decided(decision="approved"):
                yield ScriptedDecision("always" if event.always else "approve", event.by, edit)
                edit = ""
            case ev.Decided():
                said = event.value if event.decision in ("rejected", "answered") else ""
                verb = _SCRIPTED.get(event.decision, event.decision)
                yield ScriptedDecision(verb, event.by, said or "")
            case ev.Finished(via="complete", outcome="error"):
                yield ScriptedDecision("fail", None, as_text(event.result))
            case ev.Finished(via="complete"):
                # A result is written as JSON, or a receipt such as "1042" would become a number.
                said = "" if event.result is None else dumps(event.result).decode()
                yield ScriptedDecision("complete", None, said)


def all_calls(run: Run[Any]) -> list[Call]:
    """The run's calls, and then those of its children."""
    return [call for member in run.tree() for call in member.calls]


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    field = ".".join(shorten(str(part), 40) for part in first["loc"] if part != 0)
    if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
        return f"A case has no field {field!r}. The fields are: {', '.join(Case.model_fields)}."
    blank = first["type"] == "string_pattern_mismatch"
    problem = "it is blank" if blank else first["msg"].removeprefix("Value error, ")
    return f"A case's {field}: {problem}."


def load_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Read JSON Lines: one object on each line, with the fields of `Case`."""
    check_types(path=(path, str | os.PathLike))
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UsageError(f"Cannot read the cases in {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    cases: dict[str, Case] = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                case = _read(line)
                if cases.setdefault(case.id, case) is not case:
                    raise UsageError("An earlier case is the same. Give each its own id.")
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
    return list(cases.values())


def append_case(path: Path, case: Case) -> None:
    """Add a line to a file of cases, which need not exist yet."""
    if path.exists() and case.id in {known.id for known in load_cases(path)}:
        raise UsageError(f"{path} already has the case {case.id}.")
    fields = case.model_dump(mode="json", exclude_defaults=True)
    fields["request"] = case.request if case.request[1:] else case.request[0]
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            gap = b"" if file.read() in (b"", b"\n") else b"\n"
            file.write(gap + json.dumps(fields, ensure_ascii=False).encode() + b"\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _read(line: str) -> Case:
    try:
        fields = parse(line)
    except Invalid as error:  # Its second sentence is meant for a model.
        cause = str(error).rpartition(". ")[0].replace("line 1 column", "column")
        raise UsageError(f"{cause}. Write one JSON object on each line.") from None
    if not isinstance(fields, dict):
        raise UsageError('Write one case on each line, as in {"request": "..."}.')
    return Case(**fields)
