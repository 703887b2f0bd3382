"""Four narrow tools. They get the `Tracker` from `ctx.deps`."""

import re
import sqlite3
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from sureloop import Call, Context, Denied, Handoff, NotFound, Tool, Unavailable, tool
from sureloop.demos.triage.export import Number, State
from sureloop.demos.triage.tracker import Hits, Issue, Tracker, words


def _searchable(query: str) -> str:
    words(query)
    return query


Query = Annotated[str, Field(max_length=200), AfterValidator(_searchable)]


class Posted(BaseModel):
    summary_number: int


def scan_titles(ctx: Context, args: Any) -> Hits:
    tracker: Tracker = ctx.deps
    return tracker.scan_titles(args.query, args.state)


@tool(effect="read", timeout=10, fallback=scan_titles)
def search_issues(ctx: Context, query: Query, state: State | None = None) -> Hits:
    """Find the issues that hold every word of a short query."""
    tracker: Tracker = ctx.deps
    try:
        return tracker.search(query, state)
    except sqlite3.OperationalError:
        raise Unavailable("The search index is busy.") from None


@tool(effect="read", timeout=2)
def read_issue(ctx: Context, number: Number) -> Issue:
    """Read one issue and its latest comments."""
    tracker: Tracker = ctx.deps
    if issue := tracker.issue(number):
        return issue
    raise NotFound(f"There is no issue #{number}. Find one with search_issues.")


@tool(effect="read", timeout=10)
def count_issues(ctx: Context, by: Literal["label", "state"], state: State | None = None) -> str:
    """Count all issues by label or by state."""
    tracker: Tracker = ctx.deps
    try:
        counted = tracker.count(by, state)
    except sqlite3.DatabaseError:  # Neither a retry nor the model can repair it.
        raise Handoff(f"The tracker cannot count issues by {by}. What are the counts?") from None
    # A small model copies a list whole, but gives only the start of a JSON object.
    lines = [f"- {name}: {count}" for name, count in counted.counts.items()]
    rest = [f"Rarer labels not shown: {counted.values_left_out}"] if counted.values_left_out else []
    return "\n".join([f"Found {counted.issues} issues. By {by}:", *lines, *rest])


def counts_in(result: str) -> list[tuple[str, str]]:
    """The names and numbers in a result of `count_issues`."""
    return re.findall(r"^- (.+): (\d+)$", result, re.MULTILINE)


def titles_seen(calls: Iterable[Call]) -> dict[str, str]:
    """The title of each issue that the run has found or read, by number."""
    return {
        str(issue["number"]): issue["title"]
        for c in calls
        if c.outcome == "ok" and isinstance(c.result, dict)
        for issue in c.result.get("best", [c.result])
        if "number" in issue
    }


def issues_cited(text: str, titles: dict[str, str]) -> set[str]:
    """A small model copies a title well but drops its number, so a title counts as well."""
    by_title = {
        number
        for number, title in titles.items()
        # A title of one or two words could be in any text by chance.
        if len(title.split()) > 2 and title.casefold() in text.casefold()
    }
    return by_title | set(re.findall(r"#(\d+)", text))


def rests_on_sources(ctx: Context, args: Any) -> bool:
    """Answer checks come too late for a post, so its sources are checked here."""
    seen = titles_seen(ctx.calls)
    sources = issues_cited(args.text, seen)
    if not sources or not sources <= seen.keys():
        found = ", ".join(f"#{number}" for number in sorted(seen)) or "none. Use search_issues"
        raise Denied(
            f"A summary must cite issues that you found, as #NUMBER, and no others. Found: {found}."
        )
    return True


@tool(effect="idempotent", permit=rests_on_sources)
def post_summary(
    ctx: Context, text: Annotated[str, Field(min_length=1, max_length=10_000)]
) -> Posted:
    """Post the summary. Its text gives each issue that you found, as #NUMBER and its title."""
    tracker: Tracker = ctx.deps
    return Posted(summary_number=tracker.post(text, key=ctx.key))


TOOLS: list[Tool[..., Any]] = [search_issues, read_issue, count_issues, post_summary]
