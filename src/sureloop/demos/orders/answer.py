"""The answer has no free text, and must equal what the journal says happened."""

import re
from collections.abc import Iterable
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel

from sureloop import Call, Run
from sureloop.demos.orders.tools import ORDER_ID, Status

Decision = Literal[
    "found", "not_found", "not_yours", "unavailable", "bad_reply", "changed", "not_changed"
]

SENTENCES: dict[Decision, str] = {
    "found": "Order {order_id} is {status}. Delivery date: {delivery_date}.",
    "not_found": "There is no order {order_id}.",
    "not_yours": "Order {order_id} is not on your account.",
    "unavailable": "The order service is unavailable, so I could not check {order_id}.",
    "bad_reply": "The order service sent an unusable reply, so I could not check {order_id}.",
    "changed": "The delivery address of order {order_id} was changed.",
    "not_changed": "The delivery address of order {order_id} was not changed.",
}
ASK = "Which order do you mean? An order id is a capital letter, a dash and three digits."


class Finding(BaseModel):
    order_id: str  # Any text, so that the check, and not a schema error, corrects a wrong id.
    decision: Decision
    status: Status | None = None
    delivery_date: date | None = None

    def __str__(self) -> str:
        fields = vars(self) | {"delivery_date": self.delivery_date or "not known yet"}
        return SENTENCES[self.decision].format(**fields)


class Answer(BaseModel):
    orders: list[Finding]  # Empty when the user has named no order.

    def __str__(self) -> str:
        return "\n".join(map(str, self.orders)) or ASK


def named(text: str) -> list[str]:
    """The well-formed order ids in a text."""
    return list(dict.fromkeys(re.findall(rf"\b{ORDER_ID}\b", text.upper())))


def findings(calls: Iterable[Call]) -> dict[str, Finding]:
    """What the calls show of each order. A change outranks a lookup, and a success a failure."""
    usable = [c for c in calls if c.outcome not in (None, "invalid", "unknown_tool")]
    ranked = sorted(usable, key=lambda c: (c.tool == "change_address", c.outcome == "ok"))
    best = {c.args["order_id"]: c for c in ranked}
    return {c.args["order_id"]: _finding(best[c.args["order_id"]]) for c in usable}


def _finding(call: Call) -> Finding:
    decision: Decision
    match call.tool, call.outcome:
        case "order_status", "ok":
            return Finding(decision="found", **call.result)
        case _, "not_found":
            decision = "not_found"
        case _, "denied":
            decision = "not_yours"
        case "change_address", _:
            decision = "changed" if call.took_effect else "not_changed"
        case _, "unavailable" | "timeout":
            decision = "unavailable"
        case _:
            decision = "bad_reply"
    return Finding(order_id=call.args["order_id"], decision=decision)


def true_to_the_journal(run: Run[Any], answer: Answer) -> str | None:
    """Refuse an answer that leaves out, adds to or alters what the service said."""
    found, asked = findings(run.calls), named(run.text)
    if unchecked := [order_id for order_id in asked if order_id not in found]:
        return f"Call order_status for {unchecked[0]} before you answer."
    # A model that guesses an id may hit a real order, but not one that the user meant.
    meant = asked + named(" ".join(run.earlier))
    true = [finding for order_id, finding in sorted(found.items()) if order_id in meant]
    if sorted(answer.orders, key=lambda finding: finding.order_id) != true:
        right = Answer(orders=true).model_dump_json(exclude_none=True)
        return f"That is not what happened. The answer is {right}"
    return None
