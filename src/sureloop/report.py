"""A run in words. They come from the journal, never from the model."""

import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from sureloop.events import Cancelled, Corrected, Halted, Replied, Shortened
from sureloop.text import as_text, shorten, visible

if TYPE_CHECKING:
    from sureloop.run import Call, Run

Kind = Literal["title", "plain", "detail", "done", "in doubt", "not done", "advice"]
Line = tuple[Kind, str]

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
    return "\n".join(text for _, text in report_lines(run))


def report_lines(run: "Run[Any]") -> Iterator[Line]:
    """Each line with its kind, which no text can imitate. The last is the answer or the advice."""
    user = f" for {run.user}" if run.user else ""
    reason = f" ({run.reason})" if run.reason else ""
    cost = f", ${run.usage.cost_usd:.4f}" if run.usage.cost_usd else ""
    yield "title", f"Run {run.id} of {run.agent}{user}: {run.status}{reason}"
    yield "plain", f"{run.steps} steps, {run.seconds:.1f} s, {run.usage.tokens:,} tokens{cost}"
    yield "plain", f"Request: {_line(run.text)}"
    yield from _steps(run)
    writes: dict[Kind, list[str]] = {"done": [], "in doubt": [], "not done": []}
    for call in run.writes():
        kind: Kind = "done" if call.took_effect else "in doubt" if call.in_doubt else "not done"
        why = f": {call.outcome or 'waiting'}" if kind == "not done" else ""
        writes[kind].append(f"{kind.capitalize()}: {_signature(call)}{why}")
    yield from ((kind, text) for kind, texts in writes.items() for text in texts)
    if not writes["done"] and not writes["in doubt"]:
        yield "plain", "Nothing was changed."
    if run.status == "done":
        yield "plain", f"Answer: {_line(run.output, 2000)}"
    else:
        yield "advice", f"Next: {next_step(run)}"


def _steps(run: "Run[Any]") -> Iterator[Line]:
    calls = {call.id: call for call in run.calls}
    children = {child.id: child for child in run.children}
    waits = {item.id: item for item in run.pending}
    step = 0
    for event in run.events:
        if isinstance(event, Replied):
            step += 1
            if not event.reply.calls:
                yield "plain", f"  {step}. {'refused' if event.reply.refusal else 'answered'}"
            for call in (calls[proposal.id] for proposal in event.reply.calls):
                wait = waits.get(call.id)
                outcome = call.outcome or (f"waiting ({wait.kind})" if wait else "open")
                yield "plain", f"  {step}. {_signature(call)} -> {outcome}{_notes(call)}"
                if (said := wait.text if wait else call.result) is not None:
                    yield "detail", f"       {_line(said)}"
                if wait and wait.duplicate_of:
                    yield "detail", f"       A duplicate of {wait.duplicate_of}, which took effect."
                if call.child in children:
                    for kind, text in report_lines(children[call.child]):
                        yield kind, textwrap.indent(text, "       | ")
        elif isinstance(event, Corrected):
            yield "detail", f"       Sent back: {_line(event.text)}"
        elif isinstance(event, Shortened):
            yield "plain", "  The history was shortened to fit the model's context."
        elif isinstance(event, Halted):
            yield "plain", f"  {event.status.capitalize()}: {event.reason}"
        elif isinstance(event, Cancelled):
            yield "plain", f"  Cancelled by {event.by}"


def keywords(args: dict[str, Any]) -> str:
    return ", ".join(f"{k}={json.dumps(value, ensure_ascii=False)}" for k, value in args.items())


def _signature(call: "Call") -> str:
    return f"{_line(call.tool, 80)}({_line(keywords(call.args), 1000)})"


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
