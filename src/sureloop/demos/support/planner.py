"""Rules that stand in for a model. They act only if they understand every word of a request."""

import re
from dataclasses import dataclass
from typing import get_args

from sureloop import Call
from sureloop.demos.support.service import Plan, Status
from sureloop.demos.support.tools import ADDRESS, AFTER_SEARCH
from sureloop.models import Request, ToolCall, call

HELP = (
    "I can find customers by name, plan or status, show their details, cancel, renew or switch a"
    ' plan, and send a reminder, a confirmation or a "quoted message".'
)
PLANS = "|".join(get_args(Plan))
# In order: each takes its words out of the request, so "remind to renew" renews nothing.
INTENTS = {
    "remind": r"(?:renewal )?remind(?:ers?)?|to renew",
    "confirm": r"confirm(?:ation)?",
    "send": r"send|notify|tell|message|(?:^|(?<=and )|(?<=then )|(?<=please ))email",
    "cancel": r"cancel|terminate",
    "renew": r"renew|reactivate",
    "switch": r"upgrade|downgrade|switch|move|change",
    "details": r"details?|info(?:rmation)?|check|look up|when|expires?|ends?|joined|join",
    "find": r"find|search|list|show|get|who|which|what|how many|is|are|does",
}
FILLER = """
    a about account accounts address all an and any by can could currently customer customers did
    do email every everyone for from give has have her him his i it like me need of on our people
    plan plans please s status subscriber subscribers subscription subscriptions that the their
    them then there to user users want we whose with would you
"""
QUESTION = r"\s*(?:did|do|does|has|have|is|are|when|what|which|who|how|can (?!you)|could (?!you))\b"


class Unclear(Exception):
    """The request cannot be parsed, and the text says why."""


@dataclass
class Task:
    intents: set[str]
    emails: list[str]
    filters: dict[str, str]  # The arguments of a search, when no address is given.
    action: str | None
    message: str | None


def decide(request: Request) -> ToolCall | list[ToolCall] | str:
    try:
        task = parse(request.text)
    except Unclear as reason:
        return f"{reason} {HELP}"

    def made(tool: str) -> list[Call]:
        return [c for c in request.calls if c.tool == tool]

    emails = task.emails
    notify = task.message or task.intents & {"remind", "confirm"}
    if not emails:
        if not made("search_users"):
            return call("search_users", **task.filters)
        found = str(made("search_users")[0].result).removesuffix(f"\n{AFTER_SEARCH}")
        emails = re.findall(rf"\(({ADDRESS})\)", found)
        if not emails:
            wanted = ", ".join(f'{name} "{value}"' for name, value in task.filters.items())
            return f"I found no customer with {wanted}. {HELP}"
        if not (task.action or notify or "details" in task.intents):
            return found
        name = set(task.filters.get("text", "").split())
        if name and (len(emails) > 1 or not name <= set(re.findall(r"\w+", found.lower()))):
            return f"{found}\nWhich one do you mean? Give the email address."

    if task.intents & {"details", "find", "remind"} and not made("get_user_details"):
        return [call("get_user_details", email=email) for email in emails]
    if task.action and not made("update_subscription"):
        return [call("update_subscription", email=email, action=task.action) for email in emails]
    if notify and not made("notify_customer"):
        latest = made("update_subscription") or made("get_user_details")
        # A change that a person settled has only their note as its result, so look the facts up.
        if settled := [c for c in latest if c.via == "settle" and c.took_effect]:
            lookups = [c for c in made("get_user_details") if c.step > settled[0].step]
            if not lookups:
                return [call("get_user_details", email=c.args["email"]) for c in settled]
            latest = [c for c in latest if c not in settled] + lookups
        known = {c.args["email"]: c.result for c in latest if c.outcome == "ok"}
        if mails := [
            call("notify_customer", email=email, message=task.message or letter(known[email], task))
            for email in (known if latest else emails)
        ]:
            return mails
    return "\n".join(outcome_line(c) for c in request.calls if c.tool != "search_users")


def outcome_line(made: Call) -> str:
    if made.outcome != "ok":
        return f"Not done for {made.args.get('email')}: {made.result}"
    if made.via == "settle":
        return f"Done for {made.args['email']}, as a person confirmed. {made.result or ''}".strip()
    return str(made.result)


def letter(details: str, task: Task) -> str:
    """Write a reminder or a confirmation from what a tool said of the customer."""
    who, _, facts = details.removeprefix("Updated ").partition(": ")
    plan, status, end, *_ = facts.rstrip(".").split(", ")
    ask = " Please renew it." if "remind" in task.intents else ""
    return f"Hello {who.split()[0]}, your {plan} subscription is {status} and {end}.{ask}"


def parse(text: str) -> Task:
    message = None
    if quoted := re.search(r'["“]([^"“”]+)["”]|\bsaying:? (.+)', text, re.DOTALL):
        message = quoted[1] or quoted[2]
        text = text.replace(quoted[0], " ").replace("saying", " ")
    text = text.lower().replace("canceled", "cancelled")
    emails = list(dict.fromkeys(re.findall(ADDRESS, text)))
    text = re.sub(ADDRESS, " ", text)
    asks = bool(re.match(QUESTION, text))

    new_plan = re.search(rf"\bto (?:the |a )?({PLANS})\b", text)
    intents = set()
    for intent, words in INTENTS.items():
        text, count = re.subn(rf"\b(?:{words})\b", " ", text)
        if count:
            intents.add(intent)
    actions: list[str] = sorted(intents & {"cancel", "renew"})
    if "switch" in intents:
        if not new_plan:
            raise Unclear("Say which plan to switch to.")
        actions.append(f"switch_to_{new_plan[1]}")
        text = text.replace(new_plan[0], " ")

    filler = set(FILLER.split())
    rest = [word for word in re.findall(r"\w+", text) if word not in filler]
    filters = {}
    for name, kind in (("plan", Plan), ("status", Status)):
        values = {word for word in rest if word in get_args(kind)}
        if len(values) > 1:
            raise Unclear(f"Give one {name} at a time.")
        if values:
            filters[name] = values.pop()
    if unknown_words := " ".join(word for word in rest if word not in filters.values()):
        filters["text"] = unknown_words  # Perhaps a name.

    writes = actions or intents & {"remind", "confirm", "send"}
    if not intents or (asks and writes) or (message and "send" not in intents):
        raise Unclear("I could not parse that request.")
    if emails and unknown_words:
        raise Unclear(f'I could not parse "{unknown_words}".')
    if emails and actions and new_plan and "switch" not in intents:
        raise Unclear("Ask for one change at a time.")
    if len(actions) > 1 or (len(emails) > 1 and writes and len(intents - {"send"}) > 1):
        raise Unclear("Ask for one change at a time.")
    if writes and not (emails or filters):
        raise Unclear("Say which customers you mean.")
    if "confirm" in intents and not actions:
        raise Unclear("Say which change to confirm.")
    if "send" in intents and not (message or intents & {"remind", "confirm"}):
        raise Unclear("Put the message in quotes.")
    return Task(intents, emails, filters, actions[0] if actions else None, message)
