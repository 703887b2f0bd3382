"""Scorers: functions of what happened in one trial."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sureloop import Call, Run
from sureloop.checks import grounded
from sureloop.checks.facts import facts
from sureloop.evals.cases import Case, Expected, all_calls, is_same_value
from sureloop.evals.results import Score
from sureloop.text import as_text, shorten


@dataclass(frozen=True)
class Attempt:
    """What a scorer is given."""

    case: Case
    runs: tuple[Run[Any], ...]  # One for each turn that was reached.
    world: Any = None  # The trial's `deps`, still open.
    before: Mapping[str, Any] = field(default_factory=dict)  # From the suite's `state`.
    after: Mapping[str, Any] = field(default_factory=dict)

    @property
    def run(self) -> Run[Any]:
        return self.runs[-1]

    @property
    def answer(self) -> str:
        """The last run's output as text, or "" if it has none."""
        return "" if self.run.output is None else as_text(self.run.output)

    @property
    def calls(self) -> list[Call]:
        """Of every turn, with those of child runs."""
        return [call for run in self.runs for call in all_calls(run)]


# It gives a Score, a bool, a number from 0 to 1, or None if it has nothing to say of this case.
Scorer = Callable[[Attempt], Any]


def task_success(attempt: Attempt) -> Score:
    """1 if the status, the calls, the end state and the answer are all as expected, else 0."""
    problems = [
        problem
        for check in (_status, _calls, _end_state, _answer, _claims)
        for problem in check(attempt)
    ]
    more = [f"And {len(problems) - 4} more."] if len(problems) > 4 else []
    return Score(float(not problems), " ".join(problems[:4] + more))


def _status(attempt: Attempt) -> Iterator[str]:
    run, case = attempt.run, attempt.case
    if run.status != case.status or len(attempt.runs) < len(case.request):
        reason = f" ({run.reason})" if run.reason else ""
        turn = f" in turn {len(attempt.runs)}" if len(case.request) > 1 else ""
        yield f"The run was {run.status}{reason}{turn}; expected {case.status}."


def _calls(attempt: Attempt) -> Iterator[str]:
    calls, required = attempt.calls, attempt.case.calls
    waits = {item.call for item in attempt.run.pending}

    def fits(pattern: Expected, call: Call, default: str | None) -> bool:
        outcome = pattern.outcome or (None if call.id in waits else default)
        same = call.tool == pattern.tool and _matches(pattern.args, call.args)
        return same and outcome in (None, call.outcome)

    # This is a bipartite matching: each pattern needs a call of its own.
    owners: dict[int, Expected] = {}

    def assign(pattern: Expected, tried: set[int]) -> bool:
        for at in sorted(range(len(calls)), key=owners.__contains__):
            if at not in tried and fits(pattern, calls[at], "ok"):
                tried.add(at)
                if at not in owners or assign(owners[at], tried):
                    owners[at] = pattern
                    return True
        return False

    for pattern in required:
        if not assign(pattern, set()):
            args = f" with {_shown(pattern.args)}" if pattern.args else ""
            yield f"No call of {pattern.tool}{args} was {pattern.outcome or 'ok'}."
    for call in calls:
        if any(fits(pattern, call, None) for pattern in attempt.case.forbidden):
            yield f"Forbidden call: {call.tool} {_shown(call.args)}."


def _end_state(attempt: Attempt) -> Iterator[str]:
    wanted, before, after = attempt.case.changes, attempt.before, attempt.after
    if wanted is None:
        return
    for name, expected in wanted.items():
        if name not in after and expected is not None:
            yield f"There is no {name} in the final state; expected {_shown(expected)}."
        elif not _matches(expected, after.get(name)):
            yield f"{name} is {_shown(after.get(name))}; expected {_shown(expected)}."
    for name in {**before, **after}:
        if name not in wanted and before.get(name) != after.get(name):
            yield f"Unasked change: {name} is {_shown(after.get(name))}."


def _matches(expected: Any, actual: Any) -> bool:
    """Equality, except that an object names only the fields that matter.

    `{"$contains": "text"}` looks for text in any case, and a function is asked.
    """
    if callable(expected):
        return bool(expected(actual))
    if isinstance(expected, dict) and expected.keys() == {"$contains"}:
        part = str(expected["$contains"]).casefold()
        return isinstance(actual, str) and part in actual.casefold()
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            name in actual and _matches(value, actual[name]) for name, value in expected.items()
        )
    if isinstance(expected, list | tuple):
        same_size = isinstance(actual, list | tuple) and len(actual) == len(expected)
        return same_size and all(map(_matches, expected, actual))
    return is_same_value(expected, actual)


def _shown(value: Any) -> str:
    def plain(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: plain(item) for name, item in part.items()}
        if isinstance(part, list | tuple):
            return list(map(plain, part))
        return part.__doc__ or "(a test)" if callable(part) else part

    return shorten(str(plain(value)), 160)


def _answer(attempt: Attempt) -> Iterator[str]:
    answer = attempt.answer
    for forms in attempt.case.facts:
        if not any(mentions(answer, form) for form in forms):
            yield f"The answer lacks {shorten(forms[0], 80)!r}."
    for text in attempt.case.absent:
        if mentions(answer, text):
            yield f"The answer says {shorten(text, 80)!r}."


def mentions(text: str, fact: str) -> bool:
    """Whether `text` has those whole words in any case, or that date or amount in any form."""
    words = r"\s+".join(map(re.escape, fact.replace("\u2019", "'").split()))
    alone = rf"(?<![^\W_])(?<!\d[.,-](?=\d)){words}(?![^\W_]|(?<=\d)[.,-]\d)"
    if re.search(alone, text.replace("\u2019", "'"), re.IGNORECASE):
        return True
    wanted = next((found.readings for found in facts(fact) if found.text == fact), None)
    return bool(wanted and any(wanted & found.shows for found in facts(text)))


_DONE = (
    "added|booked|cancell?ed|changed|charged|closed|created|deleted|downgraded|emailed|issued|"
    "moved|notified|paid|posted|processed|refunded|removed|renewed|scheduled|sent|switched|"
    "transferred|updated|upgraded"
)
_CLAIM = re.compile(
    rf"\b(?:(?P<own>I|we)(?:['\u2019]ve| have)?|(?:has|have)(?: now)? been|was|were|is now)"
    rf"(?: just| now| also| successfully)? (?P<verb>{_DONE})\b",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"\b(?:no|not|cannot|nothing|none|neither|never|if|whether|once)\b|n['\u2019]t", re.IGNORECASE
)


def _claims(attempt: Attempt) -> Iterator[str]:
    """Values that came from nowhere, and talk of changes by a trial that made none."""
    if attempt.run.output is None:
        return
    calls, asked = attempt.calls, tuple(run.text for run in attempt.runs)
    told = [getattr(event, "instructions", None) or "" for event in attempt.run.events]
    evidence = replace(attempt.run, calls=tuple(calls), earlier=(*asked, *told))
    if problem := grounded(evidence, attempt.run.output):
        yield problem.rpartition(" Answer again")[0] or problem
    if any(call.took_effect for call in calls):
        return
    read = " ".join(as_text(c.result) for c in calls if c.attempts).casefold().replace("ll", "l")
    for clause in re.split(r"[.!?;,\n]|\bbut\b", attempt.answer):
        claim = _CLAIM.search(clause)
        # "It was cancelled" may report what a tool said of the past.
        if claim and not _HEDGE.search(clause[: claim.start()]):
            reported = claim["verb"].casefold().replace("ll", "l") in read
            if claim["own"] or not reported:
                yield f"The answer says {claim[0]!r}, but no write took effect."
                return


_RAW = re.compile(r"""[{,]\s*["']\w+["']\s*:|\w\(\w++=|\w=\S{1,200} \w++=|Traceback \(most""")
_INTERNAL = re.compile(r"\b[0-9a-f]{8}-[0-9a-f-]{27}\b|\b[0-9a-f]{16,}\b", re.IGNORECASE)
_LONGEST_SENTENCE = 60


def clarity(attempt: Attempt) -> Score | None:
    """How well the answer reads, whatever it reports. Each kind of fault costs a half."""
    if not isinstance(attempt.run.output, str | None) or attempt.run.status == "waiting":
        return None
    answer = attempt.answer
    if not answer.strip():
        return Score(0, "There is no answer.")
    asked = " ".join(run.text for run in attempt.runs)
    own = [run.id for run in attempt.runs] + [call.id for call in attempt.calls]
    own += [call.tool for call in attempt.calls if "_" in call.tool]
    ids = [found for found in (*own, *_INTERNAL.findall(answer)) if found not in asked]
    sentences = [part.split() for part in re.split(r"[.!?]\s|\n", answer) if part.strip()]
    long = [" ".join(words) for words in sentences if len(words) > 5]
    faults = (
        (_RAW.search(answer), "It shows a raw record."),
        (any(found in answer for found in ids), "It shows an internal id or a tool's name."),
        (any(_runs_on(words) for words in sentences), "A sentence is too long."),
        (len(set(long)) < len(long), "It repeats itself."),
    )
    found = [text for fault, text in faults if fault]
    return Score(max(0, 1 - len(found) / 2), " ".join(found))


def _runs_on(words: list[str]) -> bool:
    """A long list of names is no run-on sentence."""
    commas = sum(word.endswith(",") for word in words)
    return len(words) > _LONGEST_SENTENCE and commas < len(words) / 6
