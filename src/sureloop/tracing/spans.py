"""The fold of a run's events into spans. No I/O.

Ids and times come from the journal alone, so any process can end a span that another began, and
each span is ended by exactly one event. A span can be exported only once, and a run may wait for
days, so a run has one span for each stretch of driving: the first, and the later ones under it.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

from sureloop import events as ev
from sureloop.lowlevel import State
from sureloop.models import Usage

Kind = Literal["run", "step", "chat", "tool", "wait"]


@dataclass(slots=True)
class Span:
    kind: Kind
    name: str
    trace: int
    id: int
    parent: int  # 0 for none.
    start: float
    attributes: dict[str, Any]  # Never content. None stands for absent.
    end: float = 0
    error: str | None = None  # From a closed list.
    top: bool = False  # Its parent, if any, is the application's.
    # The rest is content.
    input: Any = None
    output: Any = None
    private: dict[str, Any] | None = None


def hashed(text: str, size: int = 8) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size).digest()) or 1


class Walk:
    """Takes each event of one run in order, and gives the spans that it ends."""

    def __init__(self, trace: int, parent: int, *, joined: bool = True) -> None:
        self.state = State()
        self.trace, self._parent = trace, parent
        self._joined = joined  # False if the first stretch may not have been exported.
        self._first_id = self.run_span_id = self._step_id = 0
        self._run: Span | None = None
        self._step: Span | None = None
        self._attempts: dict[str, Span] = {}
        self._waits: dict[tuple[str, str], Span] = {}
        self._ended: list[Span] = []
        self._model = ""
        self._instructions: str | None = None  # Kept until the next chat span carries them.

    def id_of(self, kind: Kind, event: ev.Event, more: str = "") -> int:
        return hashed(f"{self.trace} {event.run_id} {event.at} {event.seq} {kind} {more}")

    def feed(self, event: ev.Event) -> list[Span]:
        state = self.state
        before, pending = state.events[-1].at if state.events else event.at, state.pending
        if isinstance(event, ev.Replied | ev.Shortened) or self._model_failed(event):
            self._chat(event, before)
        elif isinstance(event, ev.Summarized):
            self._summary(event, before)
        changed = state.apply(event)
        if not self._run and (state.status == "running" or state.ended is event):
            self._begin_run(event)
        match event:
            case ev.Configured(instructions=str()):
                self._instructions = event.instructions
            case ev.Resumed():  # An attempt that is still open died with its driver.
                self._end_attempts(event, "interrupted", children=False)
            case ev.Proposed(by=None):  # A call without a model is its run's only step.
                self._begin_step(event, 1, event.at)
            case ev.Attempted():
                self._attempts[event.call] = self._tool(event, event.attempt)
            case ev.Retrying() | ev.Finished() | ev.HandedOff() | ev.Suspended():
                self._end_attempt(event)
            case ev.Corrected() if self._step:
                self._step.error, self._step.output = "unusable_reply", event.text
        if pending or state.pending:
            self._update_waits(event)
        if (changed and not state.open_calls) or isinstance(event, ev.Corrected):
            self._end_step(event.at)
        if self._run and state.status != "running":
            self._end_run(self._run, event)
        # What a person's decision ends is left to the next driver: an inbox needs no tracer.
        if event.elapsed is None and not state.ended:
            return []
        ended, self._ended = self._ended, []
        return ended

    def _span(
        self, kind: Kind, name: str, parent: int, event: ev.Event, more: str = "", /, **about: Any
    ) -> Span:
        about["sureloop.run.id"] = event.run_id
        about["gen_ai.conversation.id"] = self.state.started.conversation
        return Span(kind, name, self.trace, self.id_of(kind, event, more), parent, event.at, about)

    def _end(self, span: Span, at: float) -> None:
        span.end = max(at, span.start)  # Two machines' clocks may differ.
        self._ended.append(span)

    def _begin_run(self, event: ev.Event) -> None:
        started = self.state.started
        parent = self._first_id if self._joined else 0
        about = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": started.agent,
            "sureloop.run.parent": started.parent,
            "sureloop.resumed": event is not started,
        }
        name = f"invoke_agent {started.agent}"
        self._run = run = self._span("run", name, parent or self._parent, event, **about)
        run.top = not (parent or started.parent)
        run.input, run.private = started.text, {"user.id": started.user}
        self._first_id, self.run_span_id = self._first_id or run.id, run.id
        if self.state.open_calls:  # The rest of the step that it stopped in.
            self._begin_step(event, self.state.steps, event.at)

    def _end_run(self, run: Span, event: ev.Event) -> None:
        state = self.state
        self._end_attempts(event, None if state.status == "waiting" else "interrupted")
        self._end_step(event.at)
        # Not as gen_ai.usage, which backends add up over a trace.
        run.attributes |= _model(self._model) | {
            "sureloop.status": state.status,
            "sureloop.reason": state.reason,
            "sureloop.run.steps": state.steps,
            "sureloop.run.seconds": state.seconds,
            "sureloop.run.input_tokens": state.usage.input_tokens,
            "sureloop.run.output_tokens": state.usage.output_tokens,
            "sureloop.run.cost_usd": state.usage.cost_usd,
        }
        if isinstance(event, ev.Answered):
            run.output = event.output
        elif isinstance(event, ev.Halted) and run.private:
            run.error, run.private["sureloop.detail"] = event.reason, event.detail
        self._end(run, event.at)
        self._run = None

    def _begin_step(self, event: ev.Event, number: int, start: float) -> None:
        self._end_step(start)
        about = {"sureloop.step": number}
        self._step = self._span("step", f"step {number}", self.run_span_id, event, **about)
        self._step.start, self._step_id = start, self._step.id

    def _end_step(self, at: float) -> None:
        if self._step:
            self._end(self._step, at)
            self._step = None

    def _model_failed(self, event: ev.Event) -> bool:
        """Whether a halt came in place of a reply."""
        state = self.state
        if not isinstance(event, ev.Halted) or event.reason == "refusal":
            return False
        asking = state.tools is not None and not (state.open_calls or state.unjudged())
        return asking and (event.status == "failed" or event.reason == "seconds")

    def _chat(self, event: ev.Event, before: float) -> None:
        reply = event.reply if isinstance(event, ev.Replied) else None
        start = self._asked_at(event, before)
        self._model = reply.model if reply else self._model
        self._begin_step(event, self.state.steps + 1, start)
        about = {"gen_ai.operation.name": "chat", **_model(self._model)}
        name = f"chat {about['gen_ai.request.model'] or ''}".strip()
        span = self._span("chat", name, self._step_id, event, **about)
        span.start, span.input = start, self._new_messages()
        if reply:
            finish = "content_filter" if reply.refusal else "tool_call" if reply.calls else "stop"
            finish = "error" if reply.problem else finish
            span.attributes |= _usage(reply.usage) | {"gen_ai.response.finish_reasons": (finish,)}
            span.error = "refusal" if reply.refusal else "unusable_reply" if reply.problem else None
            parts = [_text(reply.text)] if reply.text else []
            parts += [
                {"type": "tool_call", "id": call.id, "name": call.tool, "arguments": call.arguments}
                for call in reply.calls
            ]
            span.output = [{"role": "assistant", "parts": parts, "finish_reason": finish}]
        else:
            span.error = event.reason if isinstance(event, ev.Halted) else "context_overflow"
        if self._instructions:
            span.private = {"gen_ai.system_instructions": [_text(self._instructions)]}
            self._instructions = None
        self._end(span, event.at)

    def _asked_at(self, event: ev.Event, before: float) -> float:
        """When the request began. Its retries were recorded after that."""
        if not isinstance(event, ev.Replied):
            return before
        earlier = (each.at for each in reversed(self.state.events) if each.type != "Retried")
        return max(next(earlier), event.at - event.seconds)

    def _summary(self, event: ev.Summarized, start: float) -> None:
        about = {"gen_ai.operation.name": "chat", "sureloop.summary": True, **_model(self._model)}
        span = self._span(
            "chat", "chat summary", self.run_span_id, event, **about, **_usage(event.usage)
        )
        span.start, span.output = start, [{"role": "assistant", "parts": [_text(event.text)]}]
        self._end(span, event.at)

    def _new_messages(self) -> list[dict[str, Any]]:
        """The request's new messages. Sending all the history each time would be quadratic."""
        turn = self.state.turns[-1] if self.state.turns else None
        added = [{"role": "user", "parts": [_text(each.text)]} for each in self.state.unread]
        if turn and turn.calls:
            parts = [
                {"type": "tool_call_response", "id": call.id, "response": call.result}
                for call in turn.calls
            ]
            return [{"role": "tool", "parts": parts}, *added]
        text = turn.correction if turn else self.state.started.text
        return [{"role": "user", "parts": [_text(text)]}, *added] if text else added

    def _tool(self, event: ev.CallEvent, attempt: int | None) -> Span:
        call = self.state.calls[event.call]
        tool = call.tool if call.effect else "?"  # An unlisted name is the model's own text.
        about = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "sureloop.effect": call.effect,
            "sureloop.attempt": attempt,
            "sureloop.child": call.child,
        }
        span = self._span("tool", f"execute_tool {tool}", self._step_id, event, **about)
        span.input = call.admitted.args if call.admitted else call.proposal.arguments
        return span

    def _end_attempt(self, event: ev.Retrying | ev.Finished | ev.HandedOff | ev.Suspended) -> None:
        # An outcome that no open attempt gave, such as a gate's, is a span without length.
        span = self._attempts.pop(event.call, None) or self._tool(event, None)
        if isinstance(event, ev.HandedOff):
            span.attributes["sureloop.outcome"], span.output = "handoff", event.text
        elif isinstance(event, ev.Suspended):
            span.attributes["sureloop.outcome"] = event.kind
        else:
            span.attributes["sureloop.outcome"] = event.outcome
            span.error = None if event.outcome == "ok" else event.outcome
            span.private = {"sureloop.detail": event.detail}
        if isinstance(event, ev.Finished):
            span.attributes["sureloop.via"], span.output = event.via, event.result
        self._end(span, event.at)

    def _end_attempts(self, event: ev.Event, error: str | None, *, children: bool = True) -> None:
        for call, span in list(self._attempts.items()):
            child = self.state.calls[call].child
            if children or not child:
                span.error = error if child else "interrupted"
                self._end(self._attempts.pop(call), event.at)

    def _update_waits(self, event: ev.Event) -> None:
        # A child's waits are among its own spans.
        now = {(p.id, str(p.kind)): p for p in self.state.pending if p.run_id == event.run_id}
        for key in [key for key in self._waits if key not in now]:
            span = self._waits.pop(key)
            if isinstance(event, ev.Decided):
                span.attributes["sureloop.decision"] = event.decision
                span.output, span.private = event.value, {"sureloop.by": event.by}
            else:
                span.attributes["sureloop.outcome"] = self.state.items[key[0]].outcome
            self._end(span, event.at)
        for key, item in now.items():
            if key not in self._waits:
                about = {
                    "sureloop.wait": item.kind,
                    "gen_ai.tool.name": item.tool,
                    "gen_ai.tool.call.id": item.call,
                }
                name = f"wait {item.kind}"
                self._waits[key] = self._span("wait", name, self._step_id, event, item.id, **about)
                self._waits[key].input = item.args


def _text(text: str | None) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _model(model: str) -> dict[str, Any]:
    provider, _, name = model.partition(":")
    return {
        "gen_ai.provider.name": provider or "unknown",
        "gen_ai.request.model": name or provider or None,
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "sureloop.cost_usd": usage.cost_usd,
    }
