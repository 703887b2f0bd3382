"""Each public function refuses an argument of the wrong type with a message."""

import inspect

import pytest

from sureloop import Agent, UsageError, checks, evals, mcp, tracing
from sureloop.lowlevel import open_store
from sureloop.temporal import Fleet
from sureloop.testing import Scripted

AGENT = Agent("a", model=Scripted(), store=":memory:")
SUITE = evals.Suite("s", AGENT, [evals.Case("Hello")])
RESULT = evals.Eval(
    id="e",
    suite="s",
    created=0,
    variants={"a": "m"},
    cases={},
    scorers=(),
    trials_per_case=1,
    fingerprint="",
)
# Each function with arguments that are right, and then those of its parameters that take anything.
FUNCTIONS = [
    (open_store, {}),
    (Agent, {"name": "a"}, "deps"),
    (checks.cited, {"run": None, "output": ""}, "output"),
    (checks.grounded, {"run": None, "output": ""}, "output"),
    (evals.Suite, {"name": "s", "agent": AGENT, "cases": []}, "agent"),  # `evaluate` refuses that.
    (evals.evaluate, {"suite": SUITE}),
    (evals.judge, {"model": Scripted(), "criterion": "Polite"}),
    (evals.from_autoevals, {}),
    (evals.load_cases, {}),
    (evals.list_evals, {}),
    (evals.read_eval, {"store": None, "eval_id": "e"}),
    (evals.find_patterns, {}),
    (evals.to_braintrust, {"result": RESULT}),
    (RESULT.tagged, {}),
    (RESULT.stats, {}),
    (RESULT.compare, {"variant": "a", "base": "a"}),
    (RESULT.changes_since, {}),
    (RESULT.require, {}),
    (tracing.Tracer, {"exporter": list}),
    (tracing.Tracer(list).flush, {}),
    (tracing.OTLP, {"endpoint": "http://127.0.0.1:9"}),
    (tracing.Braintrust, {}),
    (tracing.Row, {"case": "c", "scores": {}}, "expected"),
    (tracing.send_experiment, {"name": "e", "rows": []}),
    (Fleet, {}),
    (Fleet("127.0.0.1:9").submit, {"agent": AGENT, "text": "Hello"}),
    (Fleet("127.0.0.1:9").wait, {"agent": AGENT, "run_id": "r"}),
    (mcp.Server, {"name": "s", "address": "true"}),
    (mcp.as_server, {"agent": AGENT}),
    (mcp.from_file, {}),
]
CASES = [
    pytest.param(function, {**given, name: object()}, id=f"{number}-{name}")
    for number, (function, given, *free) in enumerate(FUNCTIONS)
    for name, parameter in inspect.signature(function).parameters.items()
    if name not in free and parameter.kind is not parameter.VAR_KEYWORD
]


@pytest.mark.parametrize(("function", "arguments"), CASES)
async def test_a_wrong_type_is_refused(function, arguments, monkeypatch):
    monkeypatch.delenv("BRAINTRUST_API_KEY", raising=False)  # So that nothing could be sent.
    with pytest.raises(UsageError) as refusal:
        if inspect.isawaitable(value := function(**arguments)):
            await value
    assert "BRAINTRUST_API_KEY" not in str(refusal.value)


@pytest.mark.parametrize("output", ["Count", {"type": "object"}, {"type": "str"}])
def test_a_name_or_a_json_schema_is_no_output_type(output):
    with pytest.raises(UsageError, match="give a type"):
        Agent("a", output=output)
