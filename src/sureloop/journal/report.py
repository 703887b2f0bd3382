"""A run in words. They come from the journal, never from the model."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any, Literal

from sureloop import events as ev
from sureloop.calls import Call
from sureloop.text import as_text, shorten, visible

ReportedRun = Any  # A `Run`. That module imports this one, so its name cannot be imported here.

Kind = Literal["title", "plain", "detail", "done", "in doubt", "not done", "advice"]
Line = tuple[Kind, str]

_VERBS = {
    "approval": "agent.approve({ids}, by=...) or agent.reject(...)",
    "unknown_outcome": "agent.settle({ids}, happened=..., by=...), once you have looked it up",
    "handoff": "agent.answer({ids}, text, by=...)",
}


def next_step(run: ReportedRun) -> str:
    """What a developer does to take the run further."""
    resume = f"agent.resume({run.id!r}"
    if run.pending and run.status != "running":
        first = next((item for item in run.pending if item.needs_person), run.pending[0])
        if first.kind == "external":
            # The reference itself is left out, since it may be a secret and this text is logged.
            ref = f"run.pending[{run.pending.index(first)}].ref" if first.ref else "ctx.key"
            return f"{first.tool} waits for its result. Give it with agent.complete({ref}, result)."
        if first.kind == "timer":
            return "It waits for a time. agent.recover() wakes it then."
        verb = _VERBS[first.kind].format(ids=f"{run.id!r}, {first.id!r}")
        advice = f"Decide on {first.tool} with {verb}."
        if first.kind == "approval" and first.quorum > 1:
            advice += f" It has {len(first.approved_by)} of the {first.quorum} approvals it needs."
        return advice
    if run.reason == "interrupted":
        return f"Nothing more happens until you call {resume})."
    if run.status == "stopped":
        return f"Raise the limit with {resume}, limits=Limits({run.reason}=...))."
    if run.status == "failed":
        when = "Later" if run.reason == "model_unavailable" else "Once that is fixed"
        return f"{_line(run.detail or '', 600)} {when}, call {resume})."
    if run.status == "running":
        return f"If no process is driving it, call {resume})."
    if run.direct and run.status == "done" and run.calls[0].outcome != "ok":
        return f"Its call ended as {run.calls[0].outcome}, so it has no output."
    return "Its answer is run.output." if run.status == "done" else "It cannot be resumed."


def report(run: ReportedRun) -> str:
    return "\n".join(text for _, text in report_lines(run))


def report_lines(run: ReportedRun) -> Iterator[Line]:
    """Each line with its kind, which no text can imitate. The last is the answer or the advice."""
    user = f" for {run.user}" if run.user else ""
    reason = f" ({run.reason})" if run.reason else ""
    cost = f", ${run.usage.cost_usd:.4f}" if run.usage.cost_usd else ""
    yield "title", f"Run {run.id} of {run.agent}{user}: {run.status}{reason}"
    yield "plain", f"{run.steps} steps, {run.seconds:.1f} s, {run.usage.tokens:,} tokens{cost}"
    yield "plain", f"Request: {_line(run.text)}"
    if run.files:
        yield "plain", f"Files: {_line(', '.join(file.name for file in run.files))}"
    yield from _steps(run)
    writes: dict[Kind, list[str]] = {"done": [], "in doubt": [], "not done": []}
    for call in run.writes():
        kind, text = describe_write(call)
        writes[kind].append(text)
    yield from ((kind, text) for kind, texts in writes.items() for text in texts)
    restored = any(isinstance(event, ev.Restored) for event in run.events)
    if not (writes["done"] or writes["in doubt"] or restored):
        yield "plain", "Nothing was changed."
    if run.status == "done" and run.direct:
        yield "plain", f"Outcome: {run.calls[0].outcome}"
    elif run.status == "done":
        yield "plain", f"Answer: {_line(run.output, 2000)}"
    else:
        yield "advice", f"Next: {next_step(run)}"


def describe_write(call: Call) -> Line:
    """Say whether a write happened, and claim no more than the journal knows."""
    signature = _signature(call)
    if call.took_effect:
        return "done", f"Done: {signature}"
    if call.in_doubt:
        return "in doubt", f"In doubt: {signature}"
    if call.waiting == "external":
        return "in doubt", f"Accepted, with its result still to come: {signature}"
    if call.partial:
        return "in doubt", f"Not done, though a part of the tool ran: {signature}"
    if call.waiting == "handoff":
        return "not done", f"Not done: {signature}: waiting for an answer"
    why = "handed to a person" if call.via == "answer" else call.outcome or "waiting"
    return "not done", f"Not done: {signature}: {why}"


def _steps(run: ReportedRun) -> Iterator[Line]:
    calls = {call.id: call for call in run.calls}
    children = {child.id: child for child in run.children}
    waits = {item.call or item.id: item for item in run.pending}

    def call_lines(step: int, call: Call) -> Iterator[Line]:
        wait = waits.get(call.id)
        outcome = call.outcome or (f"waiting ({wait.kind})" if wait else "open")
        yield "plain", f"  {step}. {_signature(call)} -> {outcome}{_notes(call)}"
        if (said := wait.text if wait else call.result) is not None:
            yield "detail", f"       {_line(said)}"
        if call.proposed_args is not None:
            yield "detail", f"       Edited by a person from {_line(keywords(call.proposed_args))}"
        if wait and wait.duplicate_of:
            yield "detail", f"       A duplicate of {wait.duplicate_of}."
        if call.child in children:
            for kind, text in report_lines(children[call.child]):
                yield kind, textwrap.indent(text, "       | ")

    step = 0
    for event in run.events:
        match event:
            case ev.Replied(reply=reply):
                step += 1
                if not reply.calls:
                    yield "plain", f"  {step}. {'refused' if reply.refusal else 'answered'}"
                for proposal in reply.calls:
                    yield from call_lines(step, calls[proposal.id])
            case ev.Proposed(by=None):
                yield from call_lines(1, calls[event.call])
            case ev.Corrected():
                yield "detail", f"       Sent back: {_line(event.text)}"
            case ev.Steered():
                yield "plain", f"  {event.by} added: {_line(event.text)}"
            case ev.Shortened():
                yield "plain", "  The history was shortened to fit the model's context."
            case ev.Summarized():
                yield "plain", "  The oldest history was replaced by a summary."
            case ev.Halted():
                yield "plain", f"  {event.status.capitalize()}: {event.reason}"
            case ev.Restored():
                yield "plain", "  Restored from a backup. What happened after this is not known."
            case ev.Cancelled():
                yield "plain", f"  Cancelled by {event.by}"


def keywords(args: dict[str, Any]) -> str:
    return ", ".join(f"{k}={json.dumps(value, ensure_ascii=False)}" for k, value in args.items())


def _signature(call: Call) -> str:
    return f"{_line(call.tool, 80)}({_line(keywords(call.args), 1000)})"


def _notes(call: Call) -> str:
    notes = [f"{d.decision.replace('_', ' ')}, by {d.by}" for d in call.decisions]
    if call.standing_by:
        notes.append(f"standing approval, by {call.standing_by}")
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
