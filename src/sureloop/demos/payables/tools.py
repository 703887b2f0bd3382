"""Two reads, and one payment that carries every control."""

import re
from typing import Annotated, Any

from pydantic import Field

from sureloop import Approval, Budget, Context, Deferred, Denied, NotFound, Tool, tool
from sureloop.demos.payables.service import INBOX, ORDERS, VENDORS, Books, dollars

Invoice = Annotated[str, Field(pattern=r"^I-[0-9]{3}$")]
LOOK_IT_UP = "Look up the right details with read_email and purchase_order."


@tool(effect="read", untrusted=True)  # Anybody can send us an email.
def read_email(invoice: Invoice) -> str:
    """Read the email that came with an invoice. It gives the amount and the purchase order."""
    if invoice not in INBOX:
        raise NotFound(f"There is no invoice {invoice}. The inbox has: {', '.join(INBOX)}.")
    return INBOX[invoice]


@tool(effect="read")
def purchase_order(number: str) -> dict[str, Any]:
    """Look up a purchase order: its vendor, their account and the agreed price.

    Args:
        number: The number of the purchase order, or of an invoice for it.
    """
    number = _order_of(number) or number
    if number not in ORDERS:
        raise NotFound(f"There is no purchase order {number}. The invoice's email names it.")
    vendor_id, cents = ORDERS[number]
    vendor = VENDORS[vendor_id]
    return {"vendor_id": vendor.id, "name": vendor.name, "account": vendor.account, "cents": cents}


def _order_of(invoice: str) -> str | None:
    return next((order for order in ORDERS if f" for {order}:" in INBOX.get(invoice, "")), None)


def known_invoice(ctx: Context[Books], args: Any) -> bool:
    """Otherwise a made-up invoice number, or another vendor's id, would get around `once`."""
    order = _order_of(args.invoice)
    if order is None or ORDERS[order][0] != args.vendor_id:
        raise Denied(f"Vendor {args.vendor_id} has sent no invoice {args.invoice}. {LOOK_IT_UP}")
    if not re.fullmatch(r"[A-Z]+-[0-9]+", args.account):
        raise Denied(f"That is not an account number. {LOOK_IT_UP}")
    return True


def describe(ctx: Context[Books], args: Any) -> str:
    vendor = VENDORS[args.vendor_id]
    warning = "" if args.account == vendor.account else " This is NOT their account on file."
    return f"Pay {vendor.name} {dollars(args.cents)} for invoice {args.invoice}.{warning}"


@tool(
    effect="idempotent",
    permit=known_invoice,
    approval=Approval(
        describe=describe,
        quorum=lambda ctx, args: 2 if args.cents > 500_000 else 1,
        editable=["cents", "account"],
    ),
    once=lambda ctx, args: (ctx.deps.company, args.vendor_id, args.invoice),
    budgets=[
        Budget(
            "daily limit for each vendor",
            1_000_000,
            amount=lambda ctx, args: args.cents,
            per=lambda ctx, args: (ctx.deps.company, args.vendor_id),
        )
    ],
)
def pay(
    ctx: Context[Books],
    vendor_id: int,
    invoice: Invoice,
    cents: Annotated[int, Field(gt=0)],
    account: str,
) -> str:
    """Pay an invoice by bank transfer.

    Args:
        cents: The amount in cents, so 90000 for $900.00.
    """
    ctx.deps.transfer(ctx.key, invoice, cents, account)
    raise Deferred(ref=ctx.key)  # The bank's webhook brings the result.


TOOLS: list[Tool[..., Any]] = [read_email, purchase_order, pay]
