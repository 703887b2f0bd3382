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
    assert "[1 ok] from look" in await objection(cited, "It shipped.", "shipped")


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


async def test_a_model_can_copy_the_label_that_it_was_shown_and_correct_its_answer():
    @tool(effect="read")
    def status() -> str:
        return "shipped"

    def copy(request):
        assert cited.instructions in request.instructions
        return request.messages[2].results[0].text

    model = Scripted(call("status"), "It shipped.", copy)
    agent = Agent("a", model=model, tools=[status], checks=[cited, grounded], store=":memory:")
    run = await agent.run("Has it shipped?")
    assert run.result() == "[1 ok] shipped"


@pytest.mark.parametrize(
    "answer", ["Shipped [1].", "Shipped[1][2]", "Shipped [1 ok], not found [2 not_found]"]
)
async def test_a_call_is_cited_by_its_number(objection, answer):
    assert await objection(cited, answer, "shipped", NotFound("No such order.")) is None


@pytest.mark.parametrize("label", ["[0]", "[3]", "[2 ok]", "[3 ok]", f"[{'9' * 5000}]"], ids=len)
async def test_a_number_or_outcome_that_no_call_has_is_refused(objection, label):
    problem = await objection(cited, f"Shipped [1] {label}", "shipped", NotFound("No such order."))
    assert "is no label" in problem


async def test_an_index_or_a_quoted_number_is_no_label(objection):
    assert await objection(cited, "rows[0] fails with [404] [1]", "Error [404]") is None
    assert "Add the label" in await objection(cited, "rows[0] fails with [404]", "Error [404]")


async def test_brackets_do_not_hide_an_invented_number(objection):
    assert "88213" in await objection(grounded, "Your order is [88213] [1]", "shipped")


@pytest.mark.parametrize("answer", ["{}".format, "[1]", " **[1 ok]**, [1].\n", "..."])
async def test_labels_alone_are_no_answer(objection, answer):
    assert "says nothing" in await objection(cited, answer, "shipped")


class Flag(BaseModel):
    shipped: bool
    sources: list[Citation]


async def test_a_typed_answer_needs_more_than_its_sources(objection):
    sources = [Citation(call_id="1", outcome="ok")]
    blank, flag = Sourced(text=" ", sources=sources), Flag(shipped=False, sources=sources)
    assert "says nothing" in await objection(cited, blank, "no", output=Sourced)
    assert await objection(cited, flag, "no", output=Flag) is None
