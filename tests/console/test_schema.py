import schemathesis
from console.shop import REFUND, ask, in_turn, serving
from hypothesis import HealthCheck, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from sureloop.console import Console

WAITS = {
    "settle": ask("ship"),
    "answer": ask("ask_person", question="Which?"),
    "{digest}": in_turn(ask("receipt"), REFUND),
}
CALLBACK = "a-token-for-callbacks"
CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


def test_no_request_gives_a_500_or_a_response_that_is_not_described(agent):
    console = Console(agent, callback_token=CALLBACK)
    headers = {"Authorization": f"Bearer {console.token}"}
    with serving(console) as url:
        schema = schemathesis.openapi.from_url(f"{url}/api/openapi.json", headers=headers)
        operations = [result.ok() for result in schema.get_all_operations()]
        assert len(operations) == 19
        for operation in operations:
            codes = fuzz(agent, operation, headers)
            assert min(codes) < 300, f"{operation.label} was never reached with a valid request."


def name_real_things(agent, path, case, number):
    body = case.body if isinstance(case.body, dict) else {}
    for name in ("agent", "conversation"):
        body.pop(name, None)
    if path == "/api/complete":
        body["ref"] = f"transfer-{number}"
        agent.run_sync(ask("transfer", ref=body["ref"]))
    if case.path_parameters:
        run = agent.run_sync(WAITS.get(path.rpartition("/")[2], REFUND))
        digests = [file.digest for file in run.calls[0].files]
        real = {"run_id": run.id, "call_id": run.pending[0].id, "digest": "".join(digests)}
        case.path_parameters.update({name: real[name] for name in case.path_parameters})
        if "calls" in body:
            body["calls"] = [run.pending[0].id]


def fuzz(agent, operation, headers):
    codes = []
    valid, invalid = (operation.as_strategy(generation_mode=mode) for mode in GenerationMode)

    @seed(7)
    @settings(
        max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(valid | invalid)
    def check(case):
        if len(codes) % 4:  # A made-up id gets no further than a 404.
            name_real_things(agent, operation.path, case, len(codes))
        if operation.path.endswith("/events"):  # The stream of a waiting run has no end.
            case.query = {"follow": "false"}
        callback = {"Authorization": f"Bearer {CALLBACK}"}
        response = case.call(headers=callback if operation.path == "/api/complete" else headers)
        codes.append(response.status_code)
        case.validate_response(response, checks=CHECKS)

    check()
    return codes
