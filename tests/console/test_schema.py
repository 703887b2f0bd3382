import schemathesis
from console.shop import REFUND, ask, serving
from hypothesis import HealthCheck, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from sureloop.console import Console

WAITS = {"settle": ask("ship"), "answer": ask("ask_person", question="Which?")}
CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


def test_no_request_gives_a_500_or_a_response_that_is_not_described(agent):
    console = Console(agent)
    headers = {"Authorization": f"Bearer {console.token}"}
    with serving(console) as url:
        schema = schemathesis.openapi.from_url(f"{url}/api/openapi.json", headers=headers)
        operations = [result.ok() for result in schema.get_all_operations()]
        assert len(operations) == 10
        for operation in operations:
            codes = fuzz(agent, operation, headers)
            assert min(codes) < 300, f"{operation.label} was never reached with a valid request."


def fuzz(agent, operation, headers):
    codes = []
    valid, invalid = (operation.as_strategy(generation_mode=mode) for mode in GenerationMode)

    @seed(7)
    @settings(
        max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(valid | invalid)
    def check(case):
        if case.path_parameters and len(codes) % 4:  # A made-up id gets no further than a 404.
            run = agent.run_sync(WAITS.get(operation.path.rpartition("/")[2], REFUND))
            case.path_parameters.update(run_id=run.id, call_id=run.pending[0].id)
        if operation.path.endswith("/events"):  # The stream of a waiting run has no end.
            case.query = {"follow": "false"}
        response = case.call(headers=headers)
        codes.append(response.status_code)
        case.validate_response(response, checks=CHECKS)

    check()
    return codes
