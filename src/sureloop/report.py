"""A run in words. They come from the journal, never from the model."""

import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sureloop.events import Cancelled, Corrected, Halted, Replied, Shortened
from sureloop.text import as_text, shorten, visible

if TYPE_CHECKING:
    from sureloop.run import Call, Run

_VERBS = {
    "approval": "agent.approve({ids}, by=...) or agent.reject(...)",
    "unknown_outcome": "agent.settle({ids}, happened=..., by=...), once you have looked it up",
    "handoff": "agent.answer({ids}, text, by=...)",
}


def next_step(run: "Run[Any]") -> str:
    """What a developer does to take the run further."""
    resume = f"agent.resume({run.id!r}"
    if run.pending and run.status != "running":
        first = run.pending[0]
        verb = _VERBS[first.kind].format(ids=f"{run.id!r}, {first.id!r}")
        return f"Decide on {first.tool} with {verb}."
    if run.status == "stopped":
        return f"Raise the limit with {resume}, limits=Limits({run.reason}=...))."
    if run.status == "failed":
        when = "Later" if run.reason == "model_unavailable" else "Once that is mended"
        return f"{_line(run.detail or '', 600)} {when}, call {resume})."
    if run.status == "running":
        return f"If no process is driving it, call {resume})."
    return "Its answer is run.output." if run.status == "done" else "It cannot be resumed."


def report(run: "Run[Any]") -> str:
    reason = f" ({run.reason})" if run.reason else ""
    cost = f", ${run.usage.cost_usd:.4f}" if run.usage.cost_usd else ""
    lines = [
        f"Run {run.id} of {run.agent}{f' for {run.user}' if run.user else ''}: "
        f"{run.status}{reason}",
        f"{run.steps} steps, {run.seconds:.1f} s, {run.usage.tokens:,} tokens{cost}",
        f"Request: {_line(run.text)}",
        *_steps(run),
    ]
    groups: dict[str, list[str]] = {"Done": [], "In doubt": [], "Not done": []}
    for call in run.writes():
        group = "Done" if call.took_effect else "In doubt" if call.in_doubt else "Not done"
        why = f": {call.outcome or 'waiting'}" if group == "Not done" else ""
        groups[group].append(_signature(call) + why)
    for title, calls in groups.items():
        lines += [f"{title}: {call}" for call in calls]
    if not groups["Done"] and not groups["In doubt"]:
        lines.append("Nothing was changed.")
    if run.status == "done":
        lines.append(f"Answer: {_line(run.output, 2000)}")
    else:
        lines.append(f"Next: {next_step(run)}")
    return "\n".join(lines)


def _steps(run: "Run[Any]") -> Iterator[str]:
    calls = {call.id: call for call in run.calls}
    children = {child.id: child for child in run.children}
    waits = {item.id: item for item in run.pending}
    step = 0
    for event in run.events:
        if isinstance(event, Replied):
            step += 1
            if not event.reply.calls:
                yield f"  {step}. {'refused' if event.reply.refusal else 'answered'}"
            for call in (calls[proposal.id] for proposal in event.reply.calls):
                wait = waits.get(call.id)
                outcome = call.outcome or (f"waiting ({wait.kind})" if wait else "open")
                yield f"  {step}. {_signature(call)} -> {outcome}{_notes(call)}"
                if (said := wait.text if wait else call.result) is not None:
                    yield f"       {_line(said)}"
                if wait and wait.duplicate_of:
                    yield f"       A duplicate of {wait.duplicate_of}, which took effect."
                if call.child in children:
                    yield textwrap.indent(report(children[call.child]), "       | ")
        elif isinstance(event, Corrected):
            yield f"       Sent back: {_line(event.text)}"
        elif isinstance(event, Shortened):
            yield "  The history was shortened to fit the model's context."
        elif isinstance(event, Halted):
            yield f"  {event.status.capitalize()}: {event.reason}"
        elif isinstance(event, Cancelled):
            yield f"  Cancelled by {event.by}"


def _signature(call: "Call") -> str:
    args = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.args.items())
    return f"{_line(call.tool, 80)}({_line(', '.join(args), 1000)})"


def _notes(call: "Call") -> str:
    notes = [f"{d.decision.replace('_', ' ')}, by {d.by}" for d in call.decisions]
    if call.attempts > 1:
        notes.append(f"{call.attempts} attempts")
    if call.via in ("fallback", "reconcile", "late"):
        notes.append(f"{call.via} result")
    if call.detail:
        notes.append(_line(call.detail))
    return f" [{'; '.join(notes)}]" if notes else ""


def _line(value: Any, limit: int = 200) -> str:
    """One line, so that no result can pass itself off as a line of the report."""
    return visible(shorten(as_text(value), limit)).replace("\n", "\\n")
