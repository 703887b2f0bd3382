import json
from collections import Counter
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from sureloop import Agent, NotFound, tool
from sureloop.checks import grounded
from sureloop.checks.facts import facts
from sureloop.models import call
from sureloop.testing import Scripted

# A result, a rewording of it, and a near miss.
CASES = [
    (5, "$5.00", "$5.50"),
    ({"amount_cents": 1999}, "$19.99", "$1999"),
    ({"totalCents": 500}, "five dollars", "$50"),
    ({"total": 1234.5}, "USD 1,234.50", "USD 1,234.05"),
    ({"total": 1234.5}, "1.234,50 €", "1.234,00 €"),
    ({"total": 9, "currency": "eur"}, "€9", "$9"),
    ({"revenue": 1200000}, "$1.2 million", "$1.2 billion"),
    ({"rate": 15}, "15%", "51%"),
    ({"id": "A-100"}, "a100", "$100"),
    ({"id": "A-100"}, "**A\u2011100**", "A-1000"),
    ({"id": "A-1001"}, "order 1001", "A-100"),
    ({"number": 42}, "#42", "issue 24"),
    ("Fixed in 2.4.1.", "v2.4.1", "2.4.2"),
    ("2027-03-03", "March 3, 2027", "March 3, 2026"),
    ("2027-03-04T10:00:00Z", "the 4th of Mar.", "the 3rd of April"),
    ("2027-03-25", "25/03/2027", "26/03/2027"),
    ("2027-03-25", "March 2027", "May 2027"),
    ("2027-03-25", "2027", "$25"),
    ("3 March 2027", "2027-03-03", "2027-03-30"),
    ({"cus_101": "Ann"}, "cus_101", "cus_102"),
    ({"2027-03-03": 4}, "March 3", "March 4"),
    ("Write to\nAnn@Co.com.", "ann@co.com", "ann@co.co"),
    ("joann@co.com", "JOANN@co.com", "ann@co.com"),
    ("See https://co.com/a/B-12.", "https://co.com/a/B-12 (B-12)", "https://co.com/a"),
]


@pytest.mark.parametrize("result, reworded, wrong", CASES)
async def test_rewording_passes_and_a_near_miss_is_named(objection, result, reworded, wrong):
    assert await objection(grounded, f"It is {reworded}.", result) is None
    assert wrong.removeprefix("the ") in await objection(grounded, f"It is {wrong}.", result)


async def test_counts_times_and_ordinary_words_need_no_evidence(objection):
    answer = "1. All 3 users may 2x their 30-day plan in 3-5 days, by 5pm, as MP3, on a 2nd try."
    assert await objection(grounded, answer, "nothing") is None


async def test_the_request_and_a_tools_refusal_are_evidence(objection):
    answer, refusal = "A-100 is unknown: try help@co.com.", NotFound("Ask help@co.com.")
    assert await objection(grounded, answer, refusal, request="Where is A-100?") is None


class Refund(BaseModel):
    order_id: int
    amount: float
    paid: date
    items: int


@pytest.mark.parametrize(
    "change", [{}, {"order_id": 78}, {"amount": 6}, {"paid": date(2027, 3, 4)}], ids=str
)
async def test_a_typed_answer_is_checked_field_by_field(objection, change):
    true = {"order_id": 77, "amount": 5, "paid": date(2027, 3, 3), "items": 2}
    result = "Refunded $5.00 on order 77 on March 3, 2027."
    problem = await objection(grounded, Refund(**true | change), result, output=Refund)
    assert (problem is not None) == bool(change)


@tool(effect="read")
def price(order: str) -> dict:
    return {"note": "Contact\nann@co.com", "cents": 500}


async def test_the_models_own_arguments_are_no_evidence():
    calls = [call("price", order="Z-999"), call("Z-999")]
    model = Scripted(calls, "It is Z-999.", "I do not know.", "It is Z-999.", "I still do not.")
    agent = Agent("a", model=model, tools=[price], checks=[grounded], store=":memory:")
    assert (await agent.run("Which?", conversation="c")).output == "I do not know."
    assert (await agent.run("And now?", conversation="c")).output == "I still do not."


async def test_earlier_turns_of_the_conversation_are_evidence():
    answer = "A-100 cost $5.00, says ann@co.com."
    model = Scripted(call("price", order="A-100"), "Found it.", answer)
    agent = Agent("a", model=model, tools=[price], checks=[grounded], store=":memory:")
    await agent.run("Look up A-100", conversation="c")
    assert (await agent.run("What did it cost?", conversation="c")).output == answer


PIECES = (
    "0 1 25 2027 99999999999999999999 . , - / $ € # @ % : a May march of k cents \u017fept http://"
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*PIECES.split(), " ", " ", "\n", "٣"]), max_size=14))
def test_any_text_bears_itself_out(pieces):
    for fact in facts("".join(pieces)):
        assert fact.readings <= fact.shows


async def test_error_rates_on_the_model_labelled_set(objection):
    """The figures in docs/checks.md. Run with -s to see each error."""
    lines = Path(__file__).with_name("answers.jsonl").read_text(encoding="utf-8").splitlines()
    answers, errors = Counter(), Counter()
    for case in map(json.loads, lines):
        for answer in case["answers"]:
            problem = await objection(
                grounded, answer["text"], case["result"], request=case["request"]
            )
            group = answer["by"], "supported" if answer["supported"] else "unsupported"
            answers[group] += 1
            if (problem is None) != answer["supported"]:
                errors[group] += 1
                print(*group, answer["text"], problem, sep=" | ")
    assert {group: f"{errors[group]}/{total}" for group, total in answers.items()} == {
        ("design", "supported"): "6/40",
        ("design", "unsupported"): "4/40",
        ("smollm2", "supported"): "1/38",
        ("smollm2", "unsupported"): "1/2",
    }


def test_a_word_is_no_identifier_for_a_digit_beyond_its_end():
    # Looking that far ahead from each word would also take quadratic time.
    assert [fact.text for fact in facts("a-.b-.c-1")] == ["c-1"]


async def test_a_number_that_python_prints_with_an_exponent_is_evidence(objection):
    assert await objection(grounded, "The fee is $0.00001.", {"fee": 0.00001}) is None
    assert "$0.0001" in await objection(grounded, "The fee is $0.0001.", {"fee": 0.00001})
