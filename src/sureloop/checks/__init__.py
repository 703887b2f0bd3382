"""Checks that an answer rests on evidence: `Agent(..., checks=[cited, grounded])`."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sureloop import Call, Run
from sureloop.checks.facts import Fact, currencies, facts
from sureloop.events import Outcome
from sureloop.lowlevel import check_types
from sureloop.text import shorten

__all__ = ["Citation", "cited", "grounded"]

_OUTCOMES = "|".join(get_args(Outcome))
# "[2]", "[2 ok]", or the call's id in place of its number.
_LABEL = re.compile(rf"\[(?:\d++|\w++ (?:{_OUTCOMES}))\]")
_MAX_NAMED = 5  # A correction should be short enough for a weak model to act on.


class Citation(BaseModel):
    """The two words of a result's label: "2" and "ok" for [2 ok]."""

    call_id: str
    outcome: Outcome


class _Cited:
    """The answer cites the calls that it rests on, each with the outcome that it really had."""

    cites = True
    instructions = (
        "Each tool result starts with a label in square brackets."
        " Answer in your own words, and add the label of each result that you rely on."
    )

    def __call__(self, run: Run[Any], output: Any) -> str | None:
        check_types(run=(run, Run))
        text, known = _written(output, names=False), _calls_by_label(run)
        results = _with_results(run.calls)
        choices = f"Copy from these: {_labels(run, results)}." if results else "Remove it."
        if false := _false_label(run, text, known):
            return f"{shorten(false, 60)} is no label of a result. {choices}"
        if _is_empty(to_jsonable_python(output)):
            return "Your answer says nothing. Say in words what you found or did."
        sources = {known[label].id for label in _LABEL.findall(text) if label in known}
        if results and not sources:
            return f"Add the label of each result that your answer relies on. {choices}"

        evidence = _evidence(run, [call for call in results if call.id in sources])
        loose = _unsupported(_claims(run, text), evidence)
        for call in results if loose else ():
            if len(_unsupported(loose, [_written(call.result)])) < len(loose):
                return f"Your answer also relies on {_labels(run, [call])}. Add that label."
        return None


cited = _Cited()


def grounded(run: Run[Any], output: Any) -> str | None:
    """Each identifier, email address, date and amount is in the request or a tool result."""
    check_types(run=(run, Run))
    claims = _claims(run, _written(output, names=False))
    if not claims:
        return None
    evidence = _evidence(run, run.calls)
    missing = [fact.text for fact in _unsupported(claims, evidence)]
    priced = [(fact.text, signs) for fact in claims if (signs := currencies(fact.text))]
    if priced and (known := currencies("\n".join(evidence))):
        missing += [text for text, signs in priced if not signs & known]
    if not missing:
        return None
    named = ", ".join(shorten(text, 80) for text in list(dict.fromkeys(missing))[:_MAX_NAMED])
    return f"Not in the request or any tool result: {named}. Answer again with only what they say."


def _with_results(calls: Iterable[Call]) -> list[Call]:
    """The runtime's reply to an unusable call only quotes the model, so it is no evidence."""
    return [call for call in calls if call.outcome not in (None, "invalid", "unknown_tool")]


def _evidence(run: Run[Any], calls: Iterable[Call]) -> list[str]:
    return [run.text, *(_written(call.result) for call in _with_results(calls)), *_earlier(run)]


def _calls_by_label(run: Run[Any]) -> dict[str, Call]:
    return {
        label: call
        for n, call in enumerate(run.calls, 1)
        for label in (f"[{n}]", f"[{n} {call.outcome}]", f"[{call.id} {call.outcome}]")
    }


def _false_label(run: Run[Any], text: str, known: dict[str, Call]) -> str | None:
    """The first label that no result has. An index, as in rows[0], or a quotation is no label."""
    unknown = [match for match in _LABEL.finditer(text) if match[0] not in known]
    quoted = set(_LABEL.findall("\n".join(_evidence(run, run.calls)))) if unknown else set()
    for match in unknown:
        is_index = re.match(r"[\w)]", text[match.start() - 1 : match.start()])
        if " " in match[0] or not (is_index or match[0] in quoted):
            return match[0]
    return None


def _labels(run: Run[Any], calls: list[Call]) -> str:
    numbers = {call.id: n for n, call in enumerate(run.calls, 1)}
    return ", ".join(f"[{numbers[c.id]} {c.outcome}] from {c.tool}" for c in calls[-_MAX_NAMED:])


def _is_empty(value: Any) -> bool:
    """Whether an answer holds only labels and punctuation. An empty list does say "none"."""
    match value:
        case {"call_id": str(), "outcome": str()} if len(value) == 2:
            return True
        case dict() | list() if value:
            return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
        case str():
            return not re.search(r"[^\W_]", _LABEL.sub("", value))
    return False


def _claims(run: Run[Any], text: str) -> list[Fact]:
    known, own = _calls_by_label(run), {call.id.lower() for call in run.calls}
    # A number in brackets that is no call's label may be an invented identifier.
    text = _LABEL.sub(lambda m: "\n" if m[0] in known or " " in m[0] else m[0], text)
    return [fact for fact in facts(text) if fact.readings and not fact.readings & own]


def _unsupported(claims: list[Fact], evidence: Iterable[str]) -> list[Fact]:
    wanted = {reading for claim in claims for reading in claim.readings}
    for text in evidence if wanted else ():
        for fact in facts(text):
            wanted -= fact.shows
    return [claim for claim in claims if claim.readings <= wanted]


def _earlier(run: Run[Any]) -> Iterator[str]:
    """Earlier results come as text, and should read as they did when they were values."""
    for text in run.earlier:
        try:
            yield _written(json.loads(text))
        except (ValueError, RecursionError):
            yield text


def _written(value: Any, *, names: bool = True) -> str:
    """Any key of a result may be data, but the names of an answer's fields claim nothing."""
    return "\n".join(_lines(to_jsonable_python(value), "", names))


def _lines(value: Any, name: str, names: bool) -> Iterator[str]:
    """A JSON value as text. A number follows its field's name, which tells what kind it is."""
    match value:
        case {"call_id": str(call_id), "outcome": str(outcome)} if len(value) == 2:
            yield f"[{call_id} {outcome}]"
        case dict():
            for key, item in value.items():
                if names or not key.isidentifier():
                    yield key
                yield from _lines(item, key, names)
        case list():
            for item in value:
                yield from _lines(item, name, names)
        case float():  # Written out, since Python prints a very small or large one as 1e-05.
            yield from _lines(f"{Decimal(str(value)):f}", name, names)
        case int() | str() if re.fullmatch(r"-?[\d.]+", str(value)):
            words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name) or [""]
            yield f"{'cents' if 'cents' in name.lower() else words[-1]}: {value}"
        case str():
            yield value
