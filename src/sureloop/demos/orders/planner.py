"""Rules in a model's place."""

import re

from sureloop.demos.orders.answer import Answer, findings, named
from sureloop.models import Request, ToolCall, call


def decide(request: Request) -> list[ToolCall] | Answer:
    if request.calls:
        return Answer(orders=list(findings(request.calls).values()))
    # Whatever looks like an id is passed on, since judging it is the runtime's job.
    ids = named(request.text) or re.findall(r"(?<![\w-])[A-Za-z-]*+\d[\w-]*+", request.text)[:1]
    may_change = any(tool.name == "change_address" for tool in request.tools)
    wish = re.match(r"(?i)\s*(?:please )?(?:change|deliver|send|ship)\b.*? to (.+)", request.text)
    if may_change and wish and len(ids) == 1:
        return [call("change_address", order_id=ids[0], address=wish[1].rstrip(". "))]
    return [call("order_status", order_id=order_id) for order_id in ids] or Answer(orders=[])
