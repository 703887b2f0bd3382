"""Customers in SQLite and an outbox in a Maildir. Nothing here knows of agents."""

import email
import email.policy
import mailbox
import sqlite3
from dataclasses import dataclass, replace
from datetime import date, timedelta
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from pathlib import Path
from typing import Literal, Self

from pydantic import TypeAdapter

from sureloop.demos.database import set_up, transaction

Plan = Literal["free", "basic", "premium"]
Status = Literal["active", "expired", "cancelled"]
Action = Literal["cancel", "renew", "switch_to_free", "switch_to_basic", "switch_to_premium"]

YEAR = timedelta(days=365)
TABLES = {
    "customers": "CREATE TABLE customers (name, email PRIMARY KEY, plan, status, joined, ends)",
    "changes": "CREATE TABLE changes (key PRIMARY KEY, request, result)",
}
# Name, plan, status, days since joining, and days until the subscription ends.
SAMPLE = [
    ("John Smith", "premium", "active", 718, 12),
    ("Jane Doe", "basic", "active", 225, 140),
    ("Bob Wilson", "premium", "expired", 765, -35),
    ("Alice Chen", "premium", "active", 894, 201),
    ("Carlos Ruiz", "premium", "active", 278, 87),
    ("Dana Okafor", "premium", "expired", 374, -9),
    ("Erik Lund", "premium", "cancelled", 512, -120),
    ("Fatima Haddad", "basic", "active", 704, 26),
    ("Grace Kim", "basic", "active", 55, 310),
    ("Hiro Tanaka", "basic", "active", 1031, 64),
    ("Ines Costa", "basic", "active", 187, 178),
    ("Kofi Mensah", "basic", "expired", 417, -52),
    ("Lena Fischer", "basic", "expired", 748, -18),
    ("Marco Rossi", "basic", "cancelled", 333, -75),
    ("Nadia Petrova", "free", "active", 120, 245),
    ("Omar Aziz", "free", "active", 697, 33),
    ("Priya Nair", "free", "active", 75, 290),
    ("Quinn Murphy", "free", "active", 209, 156),
    ("Rosa Silva", "free", "active", 632, 98),
    ("Sam Smith", "free", "active", 24, 341),
    ("Tara Singh", "free", "active", 318, 47),
    ("Umar Bello", "free", "active", 510, 220),
    ("Vera Novak", "free", "active", 250, 115),
    ("Wei Zhang", "free", "active", 826, 269),
    ("Ximena Lopez", "free", "active", 293, 72),
    ("Yusuf Demir", "free", "active", 540, 190),
    ("Zoe Martin", "free", "expired", 426, -61),
    ("Anton Weber", "free", "cancelled", 301, -200),
    ("Bianca Moreau", "free", "cancelled", 158, -14),
    ("Chidi Eze", "free", "active", 360, 5),
]


class UnknownCustomer(LookupError):
    """No customer has that address."""


class Refused(ValueError):
    """The change makes no sense for this subscription, and was not made."""


@dataclass(frozen=True)
class Customer:
    name: str
    email: str
    plan: Plan
    status: Status
    joined: date
    ends: date  # In the past unless the subscription is active.


@dataclass(frozen=True)
class Mail:
    id: str
    to: str
    text: str


_CUSTOMER = TypeAdapter(Customer)


@dataclass(frozen=True)
class Desk:
    """The support desk's records, in `folder`: customers.db and the Maildir outbox/."""

    folder: Path

    @classmethod
    def create(cls, folder: Path | str, *, fresh: bool = True) -> Self:
        """Fill `folder` with the sample customers. Unless `fresh`, keep any that are there."""
        desk = cls(Path(folder).absolute())
        set_up(desk.database, TABLES, desk._fill, fresh=fresh)
        return desk

    @property
    def database(self) -> Path:
        return self.folder / "customers.db"

    def search(
        self, text: str = "", plan: Plan | None = None, status: Status | None = None
    ) -> list[Customer]:
        """Customers with that plan and status whose name or address holds each word of `text`."""
        with transaction(self.database) as db:
            rows = db.execute(
                "SELECT * FROM customers"
                " WHERE plan = coalesce(?, plan) AND status = coalesce(?, status) ORDER BY name",
                (plan, status),
            ).fetchall()
        words = text.casefold().split()
        return [
            _CUSTOMER.validate_python(dict(row))
            for row in rows
            if all(word in f"{row['name']} {row['email']}".casefold() for word in words)
        ]

    def customer(self, address: str) -> Customer:
        with transaction(self.database) as db:
            return _find(db, address)

    def update(self, address: str, action: Action, *, key: str) -> Customer:
        """Change a subscription. The same `key` again changes nothing and gives the same result."""
        request = f"{action} {address.lower()}"
        with transaction(self.database, write=True) as db:
            if done := db.execute("SELECT * FROM changes WHERE key = ?", (key,)).fetchone():
                if done["request"] != request:
                    raise Refused("That key was used for another change.")
                return _CUSTOMER.validate_json(done["result"])
            new = _changed(_find(db, address), action)
            db.execute(
                "UPDATE customers SET plan = ?, status = ?, ends = ? WHERE email = ?",
                (new.plan, new.status, str(new.ends), new.email),
            )
            record = (key, request, _CUSTOMER.dump_json(new))
            db.execute("INSERT INTO changes VALUES (?, ?, ?)", record)
            return new

    def send(self, address: str, text: str) -> Customer:
        """Put an email into the outbox. Only customers can be written to."""
        customer = self.customer(address)
        message = EmailMessage()
        message["From"] = "Support <support@example.com>"
        message["To"] = customer.email
        message["Subject"] = "About your subscription"
        message["Date"] = formatdate()
        message["Message-ID"] = make_msgid(domain="example.com")
        message.set_content(text)
        self._maildir().add(message)
        return customer

    def outbox(self) -> list[Mail]:
        """Every email sent, oldest first."""
        maildir, mails = self._maildir(), []
        for key in sorted(maildir.keys(), key=lambda key: maildir[key].get_date()):
            message = email.message_from_bytes(maildir.get_bytes(key), policy=email.policy.default)
            mails.append(Mail(key, str(message["To"]), message.get_content().removesuffix("\n")))
        return mails

    def _fill(self, db: sqlite3.Connection) -> None:
        for name, plan, status, age, left in SAMPLE:
            dates = (str(date.today() + timedelta(days)) for days in (-age, left))
            row = (name, f"{name.split()[0].lower()}@co.com", plan, status, *dates)
            db.execute("INSERT INTO customers VALUES (?, ?, ?, ?, ?, ?)", row)
        self._maildir().clear()

    def _maildir(self) -> mailbox.Maildir:
        return mailbox.Maildir(self.folder / "outbox")


def _find(db: sqlite3.Connection, address: str) -> Customer:
    row = db.execute("SELECT * FROM customers WHERE email = ?", (address.lower(),)).fetchone()
    if row is None:
        raise UnknownCustomer(f"No customer has the address {address}.")
    return _CUSTOMER.validate_python(dict(row))


def _changed(customer: Customer, action: Action) -> Customer:
    today = date.today()
    if action == "renew":
        return replace(customer, status="active", ends=max(customer.ends, today) + YEAR)
    if action == "cancel":
        if customer.status == "cancelled":
            raise Refused(f"{customer.name}'s subscription is already cancelled.")
        return replace(customer, status="cancelled", ends=min(customer.ends, today))
    plan = action.removeprefix("switch_to_")
    if plan == customer.plan:
        raise Refused(f"{customer.name} is already on the {plan} plan.")
    return _CUSTOMER.validate_python(vars(customer) | {"plan": plan})
