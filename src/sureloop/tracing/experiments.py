"""An eval as a Braintrust experiment: a row for each trial, with its scores and its spans."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from sureloop import Run
from sureloop.errors import SureloopError, UsageError, needs_extra
from sureloop.lowlevel import check_types
from sureloop.text import dumps
from sureloop.tracing.attributes import BRAINTRUST_TYPES, bounded, metadata, metrics, present
from sureloop.tracing.backends import braintrust_key, braintrust_project
from sureloop.tracing.spans import Span, Walk

_Node = dict[str, Any]  # What the SDK's `start_span` takes, and "children".


@dataclass(frozen=True)
class Row:
    """One trial. `expected`, the text of `error` and that of the runs are content."""

    case: str
    scores: Mapping[str, float | None]  # From 0 to 1, or None if it could not be scored.
    runs: Sequence[Run[Any]] = ()  # Its turns.
    expected: Any = None
    error: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_types(
            case=(self.case, str),
            scores=(self.scores, Mapping),
            runs=(self.runs, list | tuple),
            error=(self.error, str | None),
            metadata=(self.metadata, Mapping),
        )
        for run in self.runs:
            check_types(run=(run, Run))


def send_experiment(
    name: str,
    rows: Iterable[Row],
    *,
    project: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    content: bool = False,
    timeout: float | None = None,
) -> str:
    """Make a new experiment, and return its URL once Braintrust has every row.

    It gives up after `timeout` seconds: by default 30, and 0.1 more for each row.
    """
    check_types(
        name=(name, str),
        rows=(rows, Iterable),
        project=(project, str | None),
        metadata=(metadata, Mapping | None),
        content=(content, bool),
        timeout=(timeout, int | float | None),
    )
    with needs_extra("braintrust"):
        if not find_spec("braintrust"):
            raise ModuleNotFoundError(name="braintrust")
    key = braintrust_key()
    about = {"project": braintrust_project(project), "experiment": name, "metadata": metadata}
    try:
        nodes = [_row(row, content) for row in rows]
        experiment = dumps([about, nodes])
    except PydanticSerializationError as error:
        raise UsageError(f"expected and metadata can hold only JSON values. {error}") from None
    timeout = timeout or 30 + len(nodes) / 10
    try:
        # The SDK keeps global state, prints tracebacks and waits without a limit, also at exit.
        done = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("upload.py"))],
            input=experiment,
            env={**os.environ, "BRAINTRUST_API_KEY": key, "BRAINTRUST_SYNC_FLUSH": "1"},
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("SURELOOP_DEBUG") else subprocess.DEVNULL,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise SureloopError(
            f"Braintrust had not taken all of {name} after {timeout:g} s. Try again later."
        ) from None
    if done.returncode:
        raise SureloopError(
            f"Braintrust did not take all of {name}. Check BRAINTRUST_API_KEY and the network; "
            "SURELOOP_DEBUG=1 shows the SDK's own error."
        )
    return str(json.loads(done.stdout.splitlines()[-1]))


def _row(row: Row, content: bool) -> _Node:
    check_types(row=(row, Row))
    for name, score in row.scores.items():
        if score is not None and not (isinstance(score, Real | Decimal) and 0 <= float(score) <= 1):
            raise UsageError(
                f"Braintrust takes scores from 0 to 1. Scale {name}, which is {score!r}."
            )
    runs, now = row.runs, time.time()
    # Braintrust pairs the rows of two experiments by their input.
    asked: dict[str, Any] = {"case": row.case}
    told: dict[str, Any] = {"error": row.error and "error"}
    if content:
        asked["requests"] = [run.text for run in runs]
        output = runs[-1].output if runs else None
        told = {"output": output, "expected": row.expected, "error": row.error}
    return {
        "name": row.case,
        "type": "eval",
        "start_time": runs[0].events[0].at if runs else now,
        "end_time": runs[-1].events[-1].at if runs else now,
        "input": bounded(asked),
        **{name: bounded(value) for name, value in present(told).items()},
        "scores": {name: s if s is None else float(s) for name, s in row.scores.items()},
        "metadata": {"runs": [run.id for run in runs], **row.metadata},
        "children": [node for run in runs for node in _tree(run, content)],
    }


def _tree(run: Run[Any], content: bool) -> list[_Node]:
    walk = Walk(trace=0, parent=0)
    spans = sorted((s for event in run.events for s in walk.feed(event)), key=lambda s: s.start)
    nodes = {span.id: _node(span, content) for span in spans}
    children = {child.id: child for child in run.children}
    tops: list[_Node] = []
    for span in spans:
        (nodes[span.parent]["children"] if span.parent in nodes else tops).append(nodes[span.id])
        if child := children.pop(span.attributes.get("sureloop.child") or "", None):
            nodes[span.id]["children"] += _tree(child, content)
    return tops


def _node(span: Span, content: bool) -> _Node:
    said = {"input": bounded(span.input), "output": bounded(span.output)} if content else {}
    return {
        "name": span.name,
        "type": BRAINTRUST_TYPES[span.kind],
        "start_time": span.start,
        "end_time": span.end,
        "metadata": metadata(span, content),
        "metrics": metrics(span),
        **present({**said, "error": span.error}),
        "children": [],
    }
