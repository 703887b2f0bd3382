"""How the newest results are put to a model in JSON mode, since a small one loses its way.

The rules go by the outcomes of the run's calls, and know no language and no application. None
names a write, or a value to give one. The model may always answer, and may repeat a read that
worked.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sureloop.calls import Call
from sureloop.messages import Results, UserMessage
from sureloop.models.base import Request
from sureloop.text import as_text

# A longer request is not repeated at all, because a shortened one could lose a condition.
MAX_REPEATED_CHARS = 400
_ANSWER = "answer now: tell the user what the results say, in full"
_EMPTY: tuple[object, ...] = (None, "", [], {})
_IDENTIFIER = re.compile(r"\S*[\d@]\S*")


@dataclass(frozen=True)
class Nudge:
    """One user's message that takes the place of the history's last `replaces` messages."""

    text: str = ""
    replaces: int = 0
    tools: Sequence[str] | None = None  # If given, the next reply may call only these.
    most_calls: int | None = None  # If given, the next reply may make no more calls than this.


def nudge(request: Request) -> Nudge:
    last = request.messages[-1]
    if not isinstance(last, Results):
        return Nudge()
    return _after_a_guess(request, last) or _after_results(request, last)


def results_text(message: Results) -> str:
    return "\n".join(f"Result of {result.call.tool}: {result.text}" for result in message.results)


def _after_results(request: Request, last: Results) -> Nudge:
    shown, calls = results_text(last) + "\n", request.calls
    answer = "answer now" if request.output_schema else _ANSWER
    if all(result.outcome == "repeated" for result in last.results):
        return Nudge(f"{shown}\nNothing new came of that, so {answer}.", 1, tools=())
    if _same_as_the_step_before(calls):
        return Nudge(f'{shown}\nThat is the same as before. Reply {{"answer": ...}}: {answer}.', 1)
    lines = [shown]
    if 0 < len(request.text) <= MAX_REPEATED_CHARS:
        lines.append(f"The request was: {request.text}")
    if all(call.effect == "read" for call in calls):
        if not all(tool.read_only for tool in request.tools):
            lines.append("Nothing has been changed.")  # Otherwise it reports what it never did.
        untried = _lookups(request)
        if untried and len(calls) == 1 and calls[0].outcome == "ok" and calls[0].result in _EMPTY:
            lines.append(f"That found nothing. You can also look with {' or '.join(untried)}.")
            return Nudge("\n".join(lines), 1)
    return Nudge("\n".join([*lines, f"If that was all, {answer}."]), 1)


def _same_as_the_step_before(calls: Sequence[Call]) -> bool:
    def of(step: int) -> list[object]:
        return [(call.tool, call.args, call.result) for call in calls if call.step == step]

    return bool(calls) and of(calls[-1].step) == of(calls[-1].step - 1)


def _after_a_guess(request: Request, last: Results) -> Nudge | None:
    """Have the model look up an id that it made up, and then put the request to it afresh.

    It copies its own earlier calls, so the steps so far are left out of these two requests.
    """
    calls = request.calls
    steps = calls[-1].step if calls else 0
    if not 0 < steps <= 2 or not all(map(_may_be_left_out, calls)):
        return None
    replaces = 2 * steps + 1
    if list(request.messages[-replaces:][:1]) != [UserMessage(request.text)]:
        return None  # Something else came between, such as a file or more words from the user.
    results = [r for m in request.messages[-replaces:] if isinstance(m, Results) for r in m.results]
    first = [call for call in calls if call.step == 1]
    key = next(filter(None, (_guessed_key(call, request) for call in first)), None)
    denials = [result.text for result in results if result.outcome == "denied"]
    advised = [name for c in first if c.outcome == "denied" for name in _reads_named(c, request)]
    found = [call for call in calls if _found_something(call)]
    failed = sum(call.outcome != "ok" for call in first)
    # A failed call that follows a read in one reply was written without the read's result.
    too_early = steps == 1 and calls[0] in found and failed
    if (key or advised or too_early) and found and found[0].step == steps:
        ids = {call.id for call in found}
        # A denial must stay in sight.
        known = [r.text for r in results if r.call.id in ids or r.outcome == "denied"]
        text = "".join(f"Known: {text}\n" for text in known) + request.text
        # It would follow a denial's advice again, and fill any spare room with the same calls.
        done = set(advised) & {call.tool for call in found}
        return Nudge(text, replaces, [t.name for t in request.tools if t.name not in done], failed)
    if steps == 1 and advised:
        return Nudge("\n\n".join([request.text, *denials]), replaces, advised, len(set(advised)))
    if steps == 1 and key and not denials and (lookups := _lookups(request, without=key)):
        advice = f"The {key} is not known yet. Look it up with {' or '.join(lookups)}."
        return Nudge(f"{request.text}\n\n{advice}", replaces, lookups, most_calls=1)
    return None


def _reads_named(call: Call, request: Request) -> list[str]:
    """The reads that a call's error points to."""
    words = set(re.findall(r"[\w-]+", as_text(call.result)))
    return [tool.name for tool in request.tools if tool.read_only and tool.name in words]


def _may_be_left_out(call: Call) -> bool:
    """The model must always see what was changed, and what a person decided."""
    read = call.effect == "read" and call.outcome == "ok"
    failed = call.outcome in ("invalid", "not_found", "skipped", "denied")
    return read or failed


def _found_something(call: Call) -> bool:
    return call.outcome == "ok" and call.result not in _EMPTY


def _guessed_key(call: Call, request: Request) -> str | None:
    """The required text argument that a call failed on, unless it is an id that was given."""
    error = as_text(call.result).casefold()
    # An invalid call only needs correcting, unless the error says where to find the value.
    names_a_lookup = bool(_reads_named(call, request))
    if not (call.outcome == "not_found" or (call.outcome == "invalid" and names_a_lookup)):
        return None
    tools = (tool for tool in request.tools if tool.name == call.tool)
    required: list[str] = [name for tool in tools for name in tool.parameters.get("required", ())]
    texts = {k: v.casefold() for k in required if isinstance(v := call.args.get(k), str)}
    key = next((name for name, value in texts.items() if value in error), next(iter(texts), None))
    if key is None or not _IDENTIFIER.fullmatch(texts[key]):
        return key
    before = request.messages[: -2 * request.calls[-1].step]
    given = [request.instructions]
    given += [results_text(m) if isinstance(m, Results) else m.text for m in before]
    return None if any(texts[key] in text.casefold() for text in given) else key


def _lookups(request: Request, without: str = "") -> list[str]:
    """The reads that the run has not tried, and that do not require the argument `without`."""
    excluded = {"wait", *(call.tool for call in request.calls)}
    return [
        tool.name
        for tool in request.tools
        if tool.read_only
        and tool.name not in excluded
        and without not in tool.parameters.get("required", ())
    ]
