"""Checks that the whole request was carried out, since a small model stops halfway."""

import re
from typing import Any

from sureloop import Run
from sureloop.demos.triage.tools import counts_in, titles_seen


def asks_to_post(text: str) -> bool:
    return bool(re.search(r"(?:^|\band |\bthen |\bplease )(?:post|publish)\b", text.lower()))


def posted_if_asked(run: Run[Any], answer: str) -> str | None:
    """Say what the journal shows. One attempt is enough, since the post may be refused."""
    attempted = any(call.tool == "post_summary" for call in run.calls)
    if asks_to_post(run.text) and titles_seen(run.calls) and not attempted:
        return "The summary is not posted: there has been no call of post_summary."
    return None


def gives_every_count(run: Run[Any], answer: str) -> str | None:
    """A request for counts "by label" or "by state" wants all of them."""
    asked = re.findall(r"\b(?:by|per|each) (label|state)\b", run.text.lower())
    for call in reversed(run.calls):
        counted = call.tool == "count_issues" and call.outcome == "ok" and call.via != "answer"
        if counted and call.args["by"] in asked:
            if all(name.casefold() in answer.casefold() for name, _ in counts_in(call.result)):
                return None
            return f"Some counts are missing. Copy this whole list as your answer:\n{call.result}"
    return None
