"""Four generic wrappers over the support desk's service. Every parameter works."""

import csv
import io
from dataclasses import asdict
from string import Template
from typing import Any, Literal, cast, get_args

from sureloop import Context, NotFound, Tool, ToolError, tool
from sureloop.demos.support.service import Action, Desk, Plan, Refused, UnknownCustomer

Table = Literal["customers", "messages"]
Record = dict[str, str]

_FIELDS = {
    "customers": ("name", "email", "plan", "status", "joined", "ends"),
    "messages": ("id", "to", "text"),
}
_ACTIONS: dict[tuple[str, str], Action] = {
    ("status", "cancelled"): "cancel",
    ("status", "active"): "renew",
    **{("plan", plan): cast(Action, f"switch_to_{plan}") for plan in get_args(Plan)},
}


@tool(effect="read")
def query_table(
    ctx: Context,
    table: Table,
    filters: Record | None = None,
    search: str = "",
    fields: list[str] | None = None,
    sort_by: str = "",
    descending: bool = False,
    limit: int = 50,
    offset: int = 0,
    count_only: bool = False,
) -> dict[str, Any]:
    """Query any table. customers has name, email, plan (free, basic, premium), status (active,
    expired, cancelled), joined, ends. messages has id, to, text.

    Args:
        filters: Values that fields must equal.
        search: Text to find in any field.
        fields: Fields to return.
    """
    _check_fields(table, *(filters or ()), *(fields or ()), *filter(None, [sort_by]))
    rows = [
        row
        for row in _rows(ctx.deps, table)
        if _has(row, filters or {}) and search.casefold() in " ".join(row.values()).casefold()
    ]
    if count_only:
        return {"total": len(rows)}
    rows.sort(key=lambda row: row[sort_by or _FIELDS[table][0]], reverse=descending)
    page = rows[max(offset, 0) :][: max(limit, 0)]
    return {"total": len(rows), "rows": [_only(row, fields) for row in page]}


@tool(effect="read")
def read_record(
    ctx: Context,
    table: Table,
    key: str,
    key_field: str = "",
    fields: list[str] | None = None,
    include_related: bool = False,
    format: Literal["json", "csv"] = "json",
) -> dict[str, Any] | str:
    """Read any one record.

    Args:
        key: A customer's email or a message's id, unless key_field names another field.
        include_related: Add a customer's messages, or a message's customer.
    """
    _check_fields(table, *(fields or ()))
    row = _one(ctx.deps, table, key, key_field)
    record: dict[str, Any] = _only(row, fields)
    if include_related and table == "customers":
        record["messages"] = [m for m in _rows(ctx.deps, "messages") if m["to"] == row["email"]]
    elif include_related:
        record["customer"] = _one(ctx.deps, "customers", row["to"])
    if format == "json":
        return record
    text = io.StringIO()
    csv.writer(text).writerows([record, record.values()])
    return text.getvalue()


@tool(effect="write")
def send_message(
    ctx: Context,
    channel: Literal["email", "sms", "push"],
    recipient: str,
    body: str,
    subject: str = "",
    cc: list[str] | None = None,
    variables: Record | None = None,
    priority: Literal["normal", "high"] = "normal",
    dry_run: bool = False,
) -> dict[str, Any]:
    """Send a message on any channel, when asked to tell, remind or notify someone.

    Args:
        recipient: A customer's email.
        cc: More customers' emails.
        variables: Values for $names in the body.
        dry_run: Only check, and do not send.
    """
    to = [_one(ctx.deps, "customers", address)["email"] for address in (recipient, *(cc or ()))]
    to = list(dict.fromkeys(to))
    if not body.strip():
        raise ToolError("The body is empty.")
    # The desk has one outbox, so the channel and the priority head the message.
    head = f"[{channel}, {priority}] {subject}".strip()
    for address in () if dry_run else to:
        ctx.deps.send(address, f"{head}\n\n{Template(body).safe_substitute(variables or {})}")
    return {"sent": not dry_run, "channel": channel, "to": to}


@tool(effect="idempotent")
def modify_record(
    ctx: Context,
    table: Table,
    key: str,
    values: Record,
    key_field: str = "",
    only_if: Record | None = None,
    fields: list[str] | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Modify any one record, as to cancel, renew, upgrade or downgrade a subscription.

    Args:
        key: A customer's email, unless key_field names another field.
        values: New values of plan or status. Status cancelled cancels, and active renews.
        only_if: Values that fields must have now.
        fields: Fields to return.
        dry_run: Only check, and do not change.
    """
    if table != "customers":
        raise ToolError("A message that was sent cannot be modified.")
    _check_fields(table, *values, *(only_if or ()), *(fields or ()))
    row = _one(ctx.deps, table, key, key_field)
    if ctx.attempt == 1 and not _has(row, only_if or {}):  # A retry may meet its own change.
        raise ToolError(f"Not modified: only_if does not match {row}.")
    # Restating a value changes nothing, except that an active subscription can be renewed.
    wanted = {
        (name, value.casefold())
        for name, value in values.items()
        if not _has(row, {name: value}) or values == {"status": "active"}
    }
    if not values or not wanted <= _ACTIONS.keys():
        raise ToolError("Set plan to free, basic or premium, or status to active or cancelled.")
    try:
        for action in () if dry_run else sorted(map(_ACTIONS.__getitem__, wanted)):
            ctx.deps.update(row["email"], action, key=f"{ctx.key} {action}")
    except (Refused, UnknownCustomer) as error:
        raise ToolError(str(error)) from None
    record = _only(_one(ctx.deps, table, row["email"]), fields)
    return {"modified": bool(wanted) and not dry_run, "record": record}


TOOLS: list[Tool[..., Any]] = [query_table, read_record, send_message, modify_record]


def _rows(desk: Desk, table: Table) -> list[Record]:
    records = desk.search() if table == "customers" else desk.outbox()
    return [{name: str(value) for name, value in asdict(record).items()} for record in records]


def _one(desk: Desk, table: Table, key: str, key_field: str = "") -> Record:
    key_field = key_field or ("email" if table == "customers" else "id")
    _check_fields(table, key_field)
    rows = [row for row in _rows(desk, table) if _has(row, {key_field: key})]
    if not rows:
        raise NotFound(f"No record in {table} has the {key_field} {key}. Find it with query_table.")
    if len(rows) > 1:
        raise ToolError(f"{len(rows)} records have that {key_field}. Use a field that is unique.")
    return rows[0]


def _has(row: Record, values: Record) -> bool:
    return all(row[name].casefold() == value.casefold() for name, value in values.items())


def _only(row: Record, fields: list[str] | None) -> Record:
    return {name: row[name] for name in fields or row}


def _check_fields(table: Table, *names: str) -> None:
    for name in names:
        if name not in _FIELDS[table]:
            raise ToolError(f"{table} has no field {name!r}. Use: {', '.join(_FIELDS[table])}.")
