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
from sureloop.text import shorten

__all__ = ["Citation", "cited", "grounded"]

_OUTCOMES = "|".join(get_args(Outcome))
_LABEL = re.compile(rf"\[(\w++) ({_OUTCOMES})\]")
_MAX_NAMED = 5  # A correction should be short enough for a weak model to act on.


class Citation(BaseModel):
    """The two words of a result's label."""

    call_id: str
    outcome: Outcome


class _Cited:
    """The answer cites the calls that it rests on, each with the outcome that it really had."""

    cites = True
    instructions = (
        "Each tool result starts with a label in square brackets."
        " In your answer, copy the label of each result that you rely on."
    )

    def __call__(self, run: Run[Any], output: Any) -> str | None:
        text = _written(output, names=False)
        calls = {(call.id, call.outcome): call for call in run.calls}
        labels = dict.fromkeys(_LABEL.findall(text))
        results = _with_results(run.calls)
        choices = f"Copy from these: {_labels(results)}." if results else "Remove it."
        for call_id, outcome in labels:
            if (call_id, outcome) not in calls:
                return f"[{shorten(call_id, 40)} {outcome}] is no label of a result. {choices}"
        if results and not labels:
            return f"Add the label of each result that your answer relies on. {choices}"

        sources = [_written(call.result) for call in _with_results(map(calls.__getitem__, labels))]
        loose = _unsupported(_claims(run, text), [run.text, *_earlier(run), *sources])
        for call in results if loose else ():
            if len(_unsupported(loose, [_written(call.result)])) < len(loose):
                return f"Your answer also relies on {_labels([call])}. Add that label."
        return None


cited = _Cited()


def grounded(run: Run[Any], output: Any) -> str | None:
    """Each identifier, email address, date and amount is in the request or a tool result."""
    claims = _claims(run, _written(output, names=False))
    if not claims:
        return None
    results = [_written(call.result) for call in _with_results(run.calls)]
    evidence = [run.text, *results, *_earlier(run)]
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


def _labels(calls: list[Call]) -> str:
    return ", ".join(f"[{call.id} {call.outcome}] from {call.tool}" for call in calls[-_MAX_NAMED:])


def _claims(run: Run[Any], text: str) -> list[Fact]:
    own = {call.id.lower() for call in run.calls}
    return [f for f in facts(_LABEL.sub("\n", text)) if f.readings and not f.readings & own]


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
