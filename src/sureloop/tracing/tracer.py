"""The listener that turns a run's events into OpenTelemetry spans."""

import os
import re
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from sureloop.errors import SureloopError, UsageError
from sureloop.events import Attempted, Cancelled, Event, Started
from sureloop.lowlevel import Observer, State, check_types
from sureloop.tracing.attributes import for_otlp
from sureloop.tracing.outbox import EXIT_SECONDS, FULL_BATCH, Outbox
from sureloop.tracing.spans import Span, Walk, hashed

MAX_BATCH_CHARS = 1_000_000  # At four bytes each, within the 10 MB that Braintrust takes.

_ORIGIN = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-([01])")  # Trace, parent span, sampled.
_SCOPE = InstrumentationScope("sureloop")
_FLAGS = TraceFlags(TraceFlags.DEFAULT), TraceFlags(TraceFlags.SAMPLED)
_FINE = Status()


@dataclass
class _Followed:
    walk: Walk
    sampled: bool
    passed: dict[int, list[Span]] = field(default_factory=dict)  # By event, until it is observed.


class Tracer(Observer):
    """For `on_event`: sends each run's spans to an OpenTelemetry exporter, from a thread.

    `exporter` may be a function that makes one, which is called on first use in each process.
    Requests, arguments, results, answers and people's ids are sent only with `content=True`.
    """

    def __init__(
        self, exporter: SpanExporter | Callable[[], SpanExporter], *, content: bool = False
    ) -> None:
        if not isinstance(content, bool):  # "false" from a settings file must not turn it on.
            raise UsageError("content must be True or False.")
        if not (callable(exporter) or hasattr(exporter, "export")):
            raise UsageError("exporter is a SpanExporter, or a function that makes one.")
        self._source, self._content = exporter, content
        self._exporters: dict[int, SpanExporter] = {}  # By process.
        self._runs: WeakKeyDictionary[State, _Followed] = WeakKeyDictionary()
        self._cancelled: deque[int] = deque(maxlen=10_000)
        self._outbox = Outbox(self._send)

    def flush(self, seconds: float = EXIT_SECONDS) -> bool:
        """Wait for the spans so far to be sent, and say whether they all were. Exit does this."""
        check_types(seconds=(seconds, int | float))
        return self._outbox.flush(seconds)

    @cached_property
    def _provider(self) -> TracerProvider:
        """For its resource and its sampler: the application's, or else the environment's."""
        provider = trace.get_tracer_provider()
        if isinstance(provider, TracerProvider):
            return provider
        return TracerProvider(shutdown_on_exit=False)

    def origin(self) -> dict[str, str]:
        parent = trace.get_current_span().get_span_context()
        trace_id = parent.trace_id or secrets.randbits(128)
        verdict = self._provider.sampler.should_sample(None, trace_id, "invoke_agent").decision
        sampled = verdict is Decision.RECORD_AND_SAMPLE
        return {"trace": f"{trace_id:032x}-{parent.span_id:016x}-{sampled:d}"}

    def observe(self, event: Event, state: State) -> None:
        if not (run := self._runs.get(state)):
            _ = self._provider  # Made now, since the SDK cannot make one while Python exits.
            run = self._runs[state] = _follow(state.started)
            for earlier in state.events[: event.seq - 1]:
                run.walk.feed(earlier)
        self._export(run, event, state)
        if event.elapsed is not None:
            walk = run.walk
            # A driver has a task of its own, so this needs no undoing. Its tools inherit it.
            span_id = (
                walk.id_of("tool", event) if isinstance(event, Attempted) else walk.run_span_id
            )
            current = SpanContext(walk.trace, span_id, False, _FLAGS[run.sampled])
            context.attach(trace.set_span_in_context(trace.NonRecordingSpan(current)))

    def release(self, state: State) -> None:
        # Whoever cancelled may have no tracer, and then the run would never get its own span.
        if isinstance(state.ended, Cancelled) and (run := self._runs.get(state)):
            self._export(run, state.ended, state)

    def _export(self, run: _Followed, event: Event, state: State) -> None:
        for new in state.events[len(run.walk.state.events) : event.seq]:
            run.passed[new.seq] = run.walk.feed(new)
        if not ((spans := run.passed.pop(event.seq, None)) and run.sampled):
            return
        if isinstance(event, Cancelled):
            if spans[-1].id in self._cancelled:  # This process both drove and cancelled it.
                return
            self._cancelled.append(spans[-1].id)
        self._outbox.put(spans)

    def _attributes(self, span: Span) -> dict[str, Any]:
        return for_otlp(span, self._content)

    def _parent(self, span: Span) -> int:
        return span.parent

    def _send(self, queue: deque[Span]) -> None:
        batch: list[ReadableSpan] = []
        size = 0
        while queue and len(batch) < FULL_BATCH and size < MAX_BATCH_CHARS:
            span = queue.popleft()
            attributes, parent = self._attributes(span), self._parent(span)
            if self._content:
                size += sum(len(value) for value in attributes.values() if isinstance(value, str))
            batch.append(
                ReadableSpan(
                    span.name,
                    SpanContext(span.trace, span.id, False, _FLAGS[True]),
                    SpanContext(span.trace, parent, False) if parent else None,
                    self._provider.resource,
                    attributes,
                    kind=SpanKind.CLIENT if span.kind == "chat" else SpanKind.INTERNAL,
                    status=Status(StatusCode.ERROR, span.error) if span.error else _FINE,
                    start_time=round(span.start * 1e9),
                    end_time=round(span.end * 1e9),
                    instrumentation_scope=_SCOPE,
                )
            )
        if (pid := os.getpid()) not in self._exporters:
            self._exporters[pid] = self._source() if callable(self._source) else self._source
        if self._exporters[pid].export(batch) is not SpanExportResult.SUCCESS:
            raise SureloopError("the backend did not take them. Check its address and the key.")


def _follow(started: Started) -> _Followed:
    if origin := _ORIGIN.fullmatch(started.origin.get("trace", "")):
        return _Followed(Walk(int(origin[1], 16), int(origin[2], 16)), origin[3] == "1")
    # It was started without a tracer.
    return _Followed(Walk(hashed(f"{started.run_id} {started.at}", 16), 0, joined=False), True)
