import re

import pytest
from pydantic import BaseModel

from sureloop import Agent, NotFound, tool
from sureloop.checks import Citation, cited, grounded
from sureloop.models import call
from sureloop.testing import Scripted


async def test_true_citations_pass_whatever_the_outcome(objection):
    answer = "It shipped {}, but the other is unknown {}.".format
    assert await objection(cited, answer, "shipped", NotFound("No such order.")) is None


async def test_an_answer_after_calls_must_cite_one(objection):
    assert re.search(r"\[\w{9} ok\] from look", await objection(cited, "It shipped.", "shipped"))


async def test_an_answer_with_no_calls_has_nothing_to_cite(objection):
    assert await objection(cited, "Which order do you mean? [optional detail]") is None


@pytest.mark.parametrize("results", [(), ("shipped",)])
async def test_an_invented_call_is_refused(objection, results):
    problem = await objection(cited, lambda *real: f"{' '.join(real)} [call_1 ok]", *results)
    assert "[call_1 ok] is no label" in problem


async def test_a_failed_call_cannot_be_cited_as_a_success(objection):
    def answer(label):
        return f"It shipped {label.replace('not_found', 'ok')}."

    problem = await objection(cited, answer, NotFound("No such order."))
    assert "ok] is no label" in problem
    assert "not_found] from look" in problem


async def test_the_call_that_a_fact_came_from_must_be_among_those_cited(objection):
    results = "shipped", {"due": "2027-03-03"}
    problem = await objection(cited, lambda first, _: f"Due on March 3 {first}", *results)
    assert "also relies on" in problem
    assert await objection(cited, lambda _, second: f"Due on March 3 {second}", *results) is None


class Sourced(BaseModel):
    text: str
    sources: list[Citation]


@pytest.mark.parametrize("outcome, passes", [("ok", True), ("timeout", False)])
async def test_a_typed_answer_cites_with_citation_fields(objection, outcome, passes):
    def answer(label):
        return Sourced(text="Shipped", sources=[Citation(call_id=label[1:10], outcome=outcome)])

    assert (await objection(cited, answer, "shipped", output=Sourced) is None) == passes


async def test_a_model_can_copy_the_label_that_it_was_shown_and_mend_its_answer():
    @tool(effect="read")
    def status() -> str:
        return "shipped"

    def copy(request):
        assert cited.instructions in request.instructions
        return request.messages[2].results[0].text

    model = Scripted(call("status"), "It shipped.", copy)
    agent = Agent("a", model=model, tools=[status], checks=[cited, grounded], store=":memory:")
    run = await agent.run("Has it shipped?")
    assert run.result() == f"[{run.calls[0].id} ok] shipped"
