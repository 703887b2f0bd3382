"""What a tool's declaration can say about approvals and budgets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Any

from sureloop.arguments import is_number
from sureloop.errors import UsageError
from sureloop.limits import MAX_AMOUNT_DIGITS
from sureloop.text import is_id
from sureloop.tools.context import Context

Hook = Callable[[Context[Any], Any], Any]  # A function of (ctx, args), plain or async.
Amount = int | float | Decimal


@dataclass(frozen=True)
class Approval:
    """When people must approve a call, and how.

    Args:
        when: Whether the call needs approval.
        describe: Gives a sentence that is shown above the exact values.
        quorum: How many different people must approve.
        editable: The fields that an approver may change.
        standing: Whether an approver may also approve the tool's later calls in the conversation.
    """

    when: bool | Hook = True
    describe: Hook | None = None
    quorum: int | Hook = 1
    editable: Sequence[str] = ()
    standing: bool = False

    def __post_init__(self) -> None:
        names = self.editable
        check_rules(
            "Approval",
            {
                "when is a bool or a function": isinstance(self.when, bool) or callable(self.when),
                "describe is a function": self.describe is None or callable(self.describe),
                "quorum is 1 or more, or a function": is_quorum(self.quorum)
                or callable(self.quorum),
                'editable is a list of field names, as in ["cents"]': is_list_of(names, str),
                "standing is True or False": isinstance(self.standing, bool),
            },
        )
        object.__setattr__(self, "editable", tuple(names))


@dataclass(frozen=True)
class Budget:
    """A cap on a sum over a sliding window of time, shared by every tool that lists it.

    Args:
        name: Budgets of the same name are one budget, in the whole store.
        limit: The most that the amounts may add up to.
        amount: What one call takes.
        per: Gives a key, such as a vendor. Each key then has a budget of its own.
        seconds: The length of the window.
    """

    name: str
    limit: Amount
    _: KW_ONLY
    amount: Amount | Hook = 1
    per: Hook | None = None
    seconds: float = 86_400

    def __post_init__(self) -> None:
        check_rules(
            f"Budget {self.name!r}",
            {
                "name is a short string": is_id(self.name),
                "limit is a number, 0 or more": is_amount(self.limit) and self.limit >= 0,
                "amount is a number or a function": is_amount(self.amount) or callable(self.amount),
                "per is a function": self.per is None or callable(self.per),
                "seconds is a positive number": is_number(self.seconds)
                and 0 < self.seconds < math.inf,
            },
        )


def is_amount(value: Any) -> bool:
    """Amounts are added exactly, so 1E-20000000 would make a sum of that many digits."""
    if not (is_number(value) or isinstance(value, Decimal)):
        return False
    number = Decimal(value)
    if not number.is_finite():
        return False
    return max(number.adjusted(), -int(number.as_tuple().exponent)) <= MAX_AMOUNT_DIGITS


def is_quorum(value: object) -> bool:
    return type(value) is int and value >= 1


def is_list_of(value: object, kind: type) -> bool:
    listed = isinstance(value, list | tuple | set | frozenset)
    return listed and all(isinstance(item, kind) for item in value)  # type: ignore[attr-defined]


def check_rules(owner: str, rules: Mapping[str, object]) -> None:
    for rule, kept in rules.items():
        if not kept:
            raise UsageError(f"{owner}: {rule}.")
