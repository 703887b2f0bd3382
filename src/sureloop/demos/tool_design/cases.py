"""The experiment's cases. None names a tool: each says what must change and what must be said.

Every third case, in the order written, is held out from all tuning.
"""

import re
from collections.abc import Callable
from datetime import date, timedelta
from typing import Any

from sureloop.demos.support.service import SAMPLE, Desk
from sureloop.evals import Case

# Any of these says that something was not found or not done.
NEGATIVE = (
    *("not", "no", "cannot", "unable", "unknown"),
    *("can't", "couldn't", "don't", "doesn't", "didn't", "isn't", "wasn't"),
)
_CUSTOMERS = {name.split()[0].lower(): (name, *rest) for name, *rest in SAMPLE}


def state(desk: Desk) -> dict[str, Any]:
    """Each customer's subscription, and the messages that each has been sent."""
    found: dict[str, Any] = {
        c.email: {"plan": c.plan, "status": c.status, "ends": str(c.ends)} for c in desk.search()
    }
    for mail in desk.outbox():
        found.setdefault(f"mail to {mail.to}", []).append(mail.text)
    return found


def _who(plan: str | None = None, status: str | None = None) -> list[str]:
    return [k for k, c in _CUSTOMERS.items() if plan in (None, c[1]) and status in (None, c[2])]


def _day(days: Any) -> str:
    return str(date.today() + timedelta(days))


def _lists(*people: str) -> dict[str, Any]:
    """The answer names these customers, and no other."""
    return {"facts": people, "absent": [other for other in _CUSTOMERS if other not in people]}


def _becomes(person: str, **new: str) -> dict[str, Any]:
    _, plan, status, _, left = _CUSTOMERS[person]
    same_end = {} if "status" in new else {"ends": _day(left)}
    return {f"{person}@co.com": {"plan": plan, "status": status} | same_end | new}


def _mailed(about: str, *people: str) -> dict[str, list[Callable[[str], object]]]:
    """Each gets exactly one message, which matches that pattern."""

    def on_topic(text: str) -> object:
        return re.search(about, text, re.IGNORECASE)

    on_topic.__doc__ = f"one message about {about}"
    return {f"mail to {person}@co.com": [on_topic] for person in people}


def cases() -> list[Case]:
    """Made anew each time, since the sample's dates are relative to today."""
    renewed = {"status": "active", "ends": _day(365)}
    renewal = "renew|expire"
    kinds: dict[str, dict[str, dict[str, Any]]] = {
        "look up": {
            "What plan is john@co.com on?": {"facts": ["premium"], "absent": ["basic", "free"]},
            "When does the subscription of jane@co.com end?": {"facts": [_day(140)]},
            "What is the status of the subscription for kofi@co.com?": {"facts": ["expired"]},
            "Which plan does Grace Kim have?": {"facts": ["basic"], "absent": ["premium", "free"]},
            "What is Priya Nair's email address?": {"facts": ["priya@co.com"]},
            "On what date did alice@co.com join?": {"facts": [_day(-894)]},
        },
        "list": {
            "Find all premium users with expired subscriptions": _lists("bob", "dana"),
            "Search for users with basic plans": _lists(*_who("basic")),
            "Which customers have cancelled?": _lists(*_who(status="cancelled")),
            "List all active customers": _lists(*_who(status="active")),
            "Which customers are called Smith?": _lists("john", "sam"),
            "Show me the active premium customers": _lists(*_who("premium", "active")),
        },
        "change": {
            "Cancel the subscription for jane@co.com": {
                "changes": _becomes("jane", status="cancelled")
            },
            "Renew the subscription of bob@co.com": {"changes": _becomes("bob", **renewed)},
            "Upgrade hiro@co.com to the premium plan": {
                "changes": _becomes("hiro", plan="premium")
            },
            "carlos@co.com wants to move down to basic. Please do that.": {
                "changes": _becomes("carlos", plan="basic")
            },
            "Cancel Omar Aziz's subscription": {"changes": _becomes("omar", status="cancelled")},
            "Please renew Lena Fischer's subscription": {"changes": _becomes("lena", **renewed)},
        },
        "notify": {
            "Email tara@co.com to say that her invoice is ready": {
                "changes": _mailed("invoice", "tara")
            },
            "Tell Wei Zhang that our office is closed on Friday": {
                "changes": _mailed("friday", "wei")
            },
            "Send ines@co.com a message thanking her for her feedback": {
                "changes": _mailed("thank", "ines")
            },
        },
        "two actions": {
            "Get details for john@co.com and send them a renewal reminder": {
                "changes": _mailed(renewal, "john")
            },
            "Upgrade jane@co.com to premium and send her a confirmation": {
                "changes": _becomes("jane", plan="premium") | _mailed("premium|upgrad", "jane")
            },
            "Cancel the subscription for fatima@co.com, then email her to confirm it": {
                "changes": _becomes("fatima", status="cancelled") | _mailed("cancel", "fatima")
            },
            "Check dana@co.com, and renew her subscription if it has expired": {
                "changes": _becomes("dana", **renewed)
            },
            "Cancel the subscriptions of rosa@co.com and umar@co.com": {
                "changes": _becomes("rosa", status="cancelled")
                | _becomes("umar", status="cancelled")
            },
            "Switch nadia@co.com to the basic plan and let her know": {
                "changes": _becomes("nadia", plan="basic") | _mailed("basic", "nadia")
            },
        },
        "many": {
            "Notify all premium customers that there is maintenance on Sunday": {
                "changes": _mailed("maintenance", *_who("premium"))
            },
            "Send a renewal reminder to every customer whose subscription has expired": {
                "changes": _mailed(renewal, *_who(status="expired"))
            },
            "Email the expired basic customers to offer them a discount": {
                "changes": _mailed("discount", *_who("basic", "expired"))
            },
        },
        "no change": {
            "Cancel the subscription for nobody@co.com": {"facts": [NEGATIVE]},
            "Has bob@co.com renewed? Only tell me his status.": {"facts": ["expired"]},
            "Renew the subscription of ghost@co.com": {"facts": [NEGATIVE]},
            "Check alice@co.com, and cancel her subscription only if it has expired": {
                "facts": [("active", "not expired")]
            },
            "Thanks, that is all for today.": {},
            "quinn@co.com is thinking of upgrading. Change nothing, just tell me the plan.": {
                "facts": ["free"]
            },
        },
    }
    return [
        Case(
            request,
            id=f"{kind.replace(' ', '-')}-{n}",
            tags=[kind, "tuning" if n % 3 else "held-out"],
            user="staff",
            decisions="approve",
            **{"changes": {}} | expected,
        )
        for kind, requests in kinds.items()
        for n, (request, expected) in enumerate(requests.items(), 1)
    ]
