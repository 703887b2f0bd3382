"""How what today's code would record differs from what was recorded, in words."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from sureloop import Tool
from sureloop import events as ev
from sureloop.lowlevel import CallState, Invalid, State, parse_arguments
from sureloop.text import as_text, dumps, shorten

Kind = Literal["instructions", "tools", "call", "result", "approver", "answer"]
Found = list[tuple[Kind, str]]

_SHORTENED = re.compile(r"… \[shortened: [^]]+]")


@dataclass(frozen=True)
class Difference:
    run_id: str  # A child's, if it lies there.
    step: int
    kind: Kind
    detail: str

    def __str__(self) -> str:
        return f"Run {self.run_id} differs at step {self.step}. {self.detail}"


def of_setup(state: State, now: ev.Configured | None) -> Found:
    if now is None:
        return []
    found: Found = []
    if now.instructions is not None:
        change = _change(state.instructions or "", now.instructions)
        found.append(("instructions", f"The instructions have changed: {change}."))
    if now.tools is not None:
        stored = json.loads(dumps(now.tools))
        old, new = ({tool.get("name"): tool for tool in x} for x in (state.tools or (), stored))
        found += [("tools", f"The tool {name} is gone.") for name in old if name not in new]
        found += [("tools", f"The tool {name} is new.") for name in new if name not in old]
        found += [
            ("tools", f"The {part} of {name} changed: {_change(old[name].get(part), tool[part])}.")
            for name, tool in new.items()
            for part in ("description", "parameters")
            if name in old and old[name].get(part) != tool[part]
        ]
    return found


def of_call(tool: Tool[..., Any] | None, call: CallState, then: ev.Event, now: ev.Event) -> Found:
    name = f"{shorten(call.tool, 80)}({shorten(call.proposal.arguments, 200)})"
    if (
        tool
        and _rests_on_other_calls(tool, then)
        and (isinstance(now, ev.Admitted) or _rests_on_other_calls(tool, now))
    ):
        return []  # Those may be in other runs, which a replay does not look at.
    if _verdict(then) != _verdict(now):
        why = f": {now.result}" if isinstance(now, ev.Finished) else "."
        why += f" ({now.detail})" if isinstance(now, ev.Finished) and now.detail else ""
        return [("call", f"{name} was {_verdict(then)}, and is now {_verdict(now)}{why}")]
    if tool and isinstance(then, ev.Admitted) and isinstance(now, ev.Admitted):
        try:  # Not a plain comparison, since a default such as the time differs on every pass.
            tool.schema.restore(parse_arguments(call.proposal.arguments), then.args)
        except Invalid:
            return [
                ("call", f"{name} would run with other values: {_change(then.args, now.args)}.")
            ]
    return []


def of_attempt(tool: Tool[..., Any] | None, then: ev.Attempted) -> Found:
    if tool is None or tool.untrusted == bool(then.untrusted):
        return []
    now = "now" if tool.untrusted else "no longer"
    return [("tools", f"The results of {tool.name} are {now} marked as untrusted.")]


def of_result(tool: Tool[..., Any] | None, then: ev.Finished) -> Found:
    cut = isinstance(then.result, str) and _SHORTENED.search(then.result)
    bare = then.via and then.result is None  # A callback or a look-up only said that it was done.
    if tool is None or tool.child or then.outcome != "ok" or cut or bare:
        return []
    for error in tool.result_type.schema.iter_errors(then.result):
        if not (error.instance is None and error.validator_value == "number"):  # That was a NaN.
            why = shorten(error.message, 200)
            return [("result", f"A result of {tool.name} no longer fits its return type: {why}.")]
    return []


def of_answer(then: ev.Event, now: ev.Event) -> Found:
    if isinstance(now, ev.Halted):
        return [("answer", now.detail or now.reason)]
    if then.type == now.type:
        return []
    if isinstance(now, ev.Corrected):
        return [("answer", f"The answer was accepted, and is now sent back: {now.text}")]
    return [("answer", "The answer was sent back, and is now accepted.")]


def _rests_on_other_calls(tool: Tool[..., Any], event: ev.Event) -> bool:
    """Whether a duplicate, a `once` key or a budget decided the verdict, and still could."""
    if isinstance(event, ev.Finished) and event.outcome == "denied":
        return bool(tool.budgets) and event.detail == "over budget"
    if tool.effect == "read" or (tool.repeatable and not tool.once):
        return False
    return (
        bool(event.duplicate_of)
        if isinstance(event, ev.Admitted)
        else _verdict(event) == "repeated"
    )


def _verdict(event: ev.Event) -> str:
    if isinstance(event, ev.Admitted):
        what = "a child agent" if event.child else f'"{event.effect}"'
        if event.standing_by:
            return f"allowed as {what} by a standing approval"
        people = f" by {event.quorum} people" if event.quorum else ""
        return f"allowed as {what} {'with' if event.expires_at else 'without'} approval{people}"
    return event.outcome if isinstance(event, ev.Finished) else event.type


def _change(old: Any, new: Any) -> str:
    """Both sides, from just before the place where they part."""
    texts = [as_text(old), as_text(new)]
    start = max(len(os.path.commonprefix(texts)) - 30, 0)  # noqa: RUF071 (These are no paths.)
    was, now = (json.dumps(text[start : start + 100], ensure_ascii=False) for text in texts)
    return f"{was} is now {now}"
