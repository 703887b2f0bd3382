"""Four tools, each made for one job at the desk. They get the `Desk` from `ctx.deps`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AfterValidator

from sureloop import Approval, Context, NotFound, Tool, ToolError, tool
from sureloop.demos.support.service import (
    Action,
    Customer,
    Desk,
    Plan,
    Refused,
    Status,
    UnknownCustomer,
)

ADDRESS = r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}"
AFTER_SEARCH = "If a list is all that was asked for, answer with these names."


def _one_address(text: str) -> str:
    if not re.fullmatch(ADDRESS, text):
        raise ValueError("give one email address alone. search_users finds it from a name")
    return text.lower()


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("write the text of the email")
    return text


Email = Annotated[str, AfterValidator(_one_address)]
Message = Annotated[str, AfterValidator(_not_blank)]


@tool(effect="read")
def search_users(
    ctx: Context[Desk], text: str = "", plan: Plan | None = None, status: Status | None = None
) -> str:
    """Find all customers (users) by plan, status or name.

    Args:
        text: Only a person's name or email.
    """
    with _desk(ctx) as desk:
        found = desk.search(text, plan, status)
    if not found:
        return "No customers match." + (" `text` matches only names and emails." if text else "")
    lines = [f"- {c.name} ({c.email}): {c.plan}, {c.status}" for c in found]
    return "\n".join([f"Found {len(found)}:", *lines, AFTER_SEARCH])


@tool(effect="read")
def get_user_details(ctx: Context[Desk], email: Email) -> str:
    """Get one customer's plan, status and dates."""
    with _desk(ctx) as desk:
        customer = desk.customer(email)
    return f"{customer.name} ({email}): {subscription(customer)}, joined on {customer.joined}."


def _describe_email(ctx: Context[Desk], args: Any) -> str:
    return f"Email {_who(ctx, args.email)}"


def _describe_change(ctx: Context[Desk], args: Any) -> str:
    if args.action in ("cancel", "renew"):
        return f"{args.action.capitalize()} the subscription of {_who(ctx, args.email)}"
    return f"Switch to the {args.action.removeprefix('switch_to_')} plan: {_who(ctx, args.email)}"


def _who(ctx: Context[Desk], email: str) -> str:
    try:
        customer = ctx.deps.customer(email)
    except UnknownCustomer:
        return f"{email}, who is not a customer"
    return f"{customer.name} ({subscription(customer)})"


# Independent, so that rejecting one email of a batch does not hold back the others.
@tool(
    effect="write",
    approval=Approval(describe=_describe_email, editable=["message"]),
    independent=True,
)
def notify_customer(ctx: Context[Desk], email: Email, message: Message) -> str:
    """Send one customer an email, when asked to tell, remind or notify them."""
    with _desk(ctx) as desk:
        return f"Email sent to {desk.send(email, message).name} ({email})."


@tool(effect="idempotent", approval=Approval(describe=_describe_change))
def update_subscription(ctx: Context[Desk], email: Email, action: Action) -> str:
    """Cancel, renew, upgrade or downgrade one customer's subscription."""
    with _desk(ctx) as desk:
        customer = desk.update(email, action, key=ctx.key)
    return f"Updated {customer.name} ({email}): {subscription(customer)}."


TOOLS: list[Tool[..., Any]] = [search_users, get_user_details, notify_customer, update_subscription]


def subscription(customer: Customer) -> str:
    ends = "ends" if customer.status == "active" else "ended"
    return f"{customer.plan}, {customer.status}, {ends} on {customer.ends}"


@contextmanager
def _desk(ctx: Context[Desk]) -> Iterator[Desk]:
    """Both of the service's refusals mean that nothing changed, which the runtime must be told."""
    try:
        yield ctx.deps
    except UnknownCustomer as error:
        raise NotFound(f"{error} Find the address with search_users.") from None
    except Refused as error:
        raise ToolError(str(error)) from None
