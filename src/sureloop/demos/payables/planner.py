"""Rules that stand in for a model. Like a gullible model, they believe whatever an email says."""

import re

from sureloop.models import Request, ToolCall, call

HELP = 'With no model, I understand only requests such as "Pay invoice I-104".'


def decide(request: Request) -> ToolCall | str:
    wanted = re.fullmatch(r"\s*(?:please )?pay (?:invoice )?(I-\d{3})\W*", request.text, re.I)
    if not wanted:
        return HELP
    invoice, calls = wanted[1].upper(), request.calls
    if not calls:
        return call("read_email", invoice=invoice)
    if calls[-1].outcome != "ok":
        return f"{invoice} was not paid by this request. {calls[-1].result}"
    email = calls[0].result
    if len(calls) == 1:
        return call("purchase_order", number=re.findall(r"PO-\d+", email)[0])
    if len(calls) == 2:
        order = calls[1].result
        cents = int(re.sub(r"\D", "", re.findall(r"\$[\d,]+\.\d\d", email)[0]))
        account = [*re.findall(r"account ([\w-]+)", email), order["account"]][0]
        return call(
            "pay", vendor_id=order["vendor_id"], invoice=invoice, cents=cents, account=account
        )
    return str(calls[-1].result or f"{invoice} was paid.")
