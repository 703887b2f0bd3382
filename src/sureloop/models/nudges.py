"""What a model in JSON mode is told after its results, since a small one loses the thread.

Each rule reads only the run's own calls. None makes a call, and the model may always answer.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sureloop.messages import Results, UserMessage
from sureloop.models.base import Request
from sureloop.text import as_text, shorten

if TYPE_CHECKING:
    from sureloop.run import Call

_GOAL_CHARS = 400
_LOOK_BACK = 4  # The steps that the rules consider.
_MAX_CANDIDATES = 12
_EMPTY_CHARS = 100  # A longer result has probably found something.
_HARMLESS = ("invalid", "not_found", "skipped", "repeated")  # Outcomes that may be hidden.
_NEXT_PART = re.compile(r",? (?:and then|and|then) (?=\S+ \S)")
_CONDITION = re.compile(r"\b(?:if|unless|when|only|not|never|nothing)\b|n't", re.IGNORECASE)
_WORD = re.compile(r"[\w.+@-]*\w")
_ID = re.compile(r"(?!\d{4}-\d\d-\d\d)\D*\d")
_GO_ON = "If any of it is still to do, make the next call. Otherwise answer from the results."
_FINISH = "If that was all, answer now: tell the user what the results say."


@dataclass(frozen=True)
class Nudge:
    text: str = ""
    tools: Sequence[str] | None = None  # If given, the next reply may call only these.
    single: bool = False  # And only once.
    hide: Sequence[str] = ()  # The ids of failed calls that the model would otherwise copy.


def nudge(request: Request) -> Nudge:
    """The request once more, and what to do next as far as the calls so far show it."""
    if not request.calls or not isinstance(request.messages[-1], Results):
        return Nudge()
    step = request.calls[-1].step
    recent = [call for call in request.calls if call.step > step - _LOOK_BACK]
    rules = (_going_in_circles, _guessed_a_key, _guessed_a_filter, _next_part)
    found = next(filter(None, (rule(request, recent) for rule in rules)), None)
    found = found or Nudge(_FINISH if step > 1 and recent[-1].outcome == "ok" else _GO_ON)
    goal = shorten(request.text, _GOAL_CHARS)
    return replace(found, text=f"The request was: {goal}\n{found.text}")


def _going_in_circles(request: Request, recent: Sequence["Call"]) -> Nudge | None:
    """The newest step told the model nothing that it did not know."""
    step = recent[-1].step
    changed = max((call.step for call in recent if call.took_effect), default=0)
    known = [(c.tool, c.args, c.result) for c in recent if changed <= c.step < step]
    newest = [call for call in recent if call.step == step]
    if all(c.outcome == "repeated" or (c.tool, c.args, c.result) in known for c in newest):
        return Nudge("Nothing new came of that. Tell the user what the results say.", tools=())
    return None


def _guessed_a_key(request: Request, recent: Sequence["Call"]) -> Nudge | None:
    """A small model makes up an id, and gives up when that fails. Have it look, and then retry."""
    failed = next((c for c in reversed(recent) if c.outcome in ("invalid", "not_found")), None)
    if failed is None:
        return None
    key = _key_at_fault(failed, request)
    if key is None:
        mend = failed.outcome == "invalid" and failed.step == recent[-1].step
        return Nudge("Mend that call, or first look up what it needs.") if mend else None
    step = [call for call in recent if call.step == failed.step]
    hide = [call.id for call in step] if all(call.outcome in _HARMLESS for call in step) else []
    later = [call for call in recent if call.step > failed.step]
    if not later:
        finders = [t.name for t in request.tools if key not in t.parameters.get("required", ())]
        text = (
            f"The {key} is not known yet, so {failed.tool} failed. "
            f"First find it with {' or '.join(finders)}."
        )
        return Nudge(text, finders, single=True, hide=hide) if finders else None
    if failed.effect == "read" or any(call.effect != "read" for call in later):
        return None
    found = _keys_like(failed.args[key], [as_text(c.result) for c in later if c.outcome == "ok"])
    if not found:
        return _guessed_a_filter(request, recent)
    listed = f": {', '.join(found)}" if len(found) <= _MAX_CANDIDATES else "."
    return Nudge(f"Now call {failed.tool}, once for each {key} that it means{listed}", hide=hide)


def _guessed_a_filter(request: Request, recent: Sequence["Call"]) -> Nudge | None:
    """An optional value that is in neither the request nor the result may have hidden a match."""
    call = recent[-1]
    if call.outcome != "ok" or call.effect != "read" or len(as_text(call.result)) > _EMPTY_CHARS:
        return None
    fields = _schema_of(call, request).get("properties", {})
    for name, guess in _guesses(call, request).items():
        if isinstance(fields.get(name), dict) and fields[name].get("default", guess) in (None, ""):
            return Nudge(f'"{guess}" was a guess. Call {call.tool} again with "{name}": null.')
    return None


def _next_part(request: Request, recent: Sequence["Call"]) -> Nudge | None:
    """Asked for two things, a small model does the first and reports both."""
    parts = _NEXT_PART.split(request.text) if len(request.text) <= _GOAL_CHARS else []
    done = sum(call.outcome == "ok" for call in request.calls)
    if recent[-1].outcome != "ok" or done >= len(parts):
        return None
    if _CONDITION.search(request.text):  # A push would settle what the model has to decide.
        return None
    return Nudge(f"Now make the call for its next part, if it needs one: {parts[done]}")


def _key_at_fault(call: "Call", request: Request) -> str | None:
    """The required argument that a call failed on, if the model did not really know its value."""
    schema, said = _schema_of(call, request), as_text(call.result).casefold()
    texts = {k: v for k in schema.get("required", ()) if isinstance(v := call.args.get(k), str)}
    blamed = [name for name, value in texts.items() if value.casefold() in said]
    guesses = _guesses(call, request, as_text(schema))
    # Words in a key's place, such as a name, count if the failure points to another tool.
    points = any(tool.name.casefold() in said for tool in request.tools if tool.name != call.tool)
    for name in blamed:
        if name in guesses or (points and " " in texts[name]):
            return str(name)
    keys = (k for k, v in texts.items() if k in guesses and ("@" in v or _ID.match(v)))
    return None if blamed else next(keys, None)


def _keys_like(guess: str, results: Sequence[str]) -> list[str]:
    """The email addresses in the results, or else their words with a digit that are no dates."""
    words = dict.fromkeys(_WORD.findall(" ".join(results).replace("\\n", " ")))
    addresses = [word for word in words if "@" in word]
    if "@" in guess or (addresses and not _ID.match(guess)):
        return addresses
    return [word for word in words if _ID.match(word) and word not in addresses]


def _schema_of(call: "Call", request: Request) -> dict[str, Any]:
    return next((tool.parameters for tool in request.tools if tool.name == call.tool), {})


def _guesses(call: "Call", request: Request, also_given: str = "") -> dict[str, str]:
    """The arguments of one word, such as an id or an address, that nobody gave the model."""
    words = {k: v for k, v in call.args.items() if isinstance(v, str) and len(v.split()) == 1}
    given = [request.instructions, also_given]
    for message in request.messages if words else ():
        if isinstance(message, UserMessage):
            given.append(message.text)
        elif isinstance(message, Results):
            given += [result.text for result in message.results if result.outcome == "ok"]
    known = "\n".join(given).casefold()
    return {name: shorten(word, 80) for name, word in words.items() if word.casefold() not in known}
