"""Rules in a model's place: search and count, read the best hits, draft, and post if asked."""

import re
from collections.abc import Iterator, Sequence

from sureloop import Call
from sureloop.demos.triage.checks import asks_to_post
from sureloop.demos.triage.tools import counts_in
from sureloop.models import Request, ToolCall, call

MAX_READ = 3
FILLER = """
    a about all an and any are by can closed concerning count do draft each find for give have
    how in is issue issues it label labels list many me mention mentioning most of on open our per
    please post problem problems publish read regarding related report reported research s search
    show state summarise summarize summary tell that the them then there to tracker up we what
    which with write you
"""


def decide(request: Request) -> list[ToolCall] | str:
    text = request.text.lower()
    calls = [c for c in request.calls if c.outcome != "invalid"]  # Those are made again.
    made = {c.tool for c in calls}
    numbers = list(dict.fromkeys(re.findall(r"(?:#|\bissue )(\d{1,9})\b", text)))
    words = re.findall(r"[^\W_]+", text)
    filler = set(FILLER.split())
    topic = [word for word in dict.fromkeys(words) if word not in filler and word not in numbers]
    states = {"open", "closed"} & set(words)
    only = {"state": states.pop()} if len(states) == 1 else {}
    post = asks_to_post(text)

    if not calls:
        if numbers:
            return [call("read_issue", number=int(number)) for number in numbers]
        if "label" in text or (not topic and only):
            count = call("count_issues", by="label", **only)
        else:
            count = call("count_issues", by="state")
        query = " ".join(topic)[:200]
        return [call("search_issues", query=query, **only), count] if topic else [count]

    hits = [c.result["best"] for c in calls if c.tool == "search_issues" and c.outcome == "ok"]
    if hits and hits[0] and "read_issue" not in made:
        return [call("read_issue", number=hit["number"]) for hit in hits[0][:MAX_READ]]
    if post and "post_summary" not in made and "read_issue" in made:
        return [call("post_summary", text="\n".join(line for line, _ in draft(calls)))]
    positions = {c.id: n for n, c in enumerate(request.calls, 1)}
    lines = [f"{line} [{positions[c.id]} {c.outcome}]" for line, c in draft(calls)]
    if post and "post_summary" not in made:
        lines.append("Nothing was posted, since there is no issue to cite.")
    return "\n".join(lines)


def draft(calls: Sequence[Call]) -> Iterator[tuple[str, Call]]:
    """Each line of the summary, with the call that it rests on."""
    for c in calls:
        result = c.result
        if c.outcome != "ok":
            yield f"{c.tool} did not succeed: {result}", c
        elif c.via == "answer":
            yield f"A person answered for {c.tool}: {result}", c
        elif c.tool == "search_issues":
            where = "title" if c.via == "fallback" else "text"
            which = f"{c.args.get('state') or 'all'} issues".capitalize()
            yield f'{which} with "{c.args["query"]}" in their {where}: {result["total"]}.', c
        elif c.tool == "count_issues":
            counts = ", ".join(f"{name} {count}" for name, count in counts_in(result))
            which = f"{c.args.get('state') or 'all'} issues".capitalize()
            yield f"{which} in the tracker, by {c.args['by']}: {counts or 'none'}.", c
        elif c.tool == "read_issue":
            said = [result["body"], *(comment["body"] for comment in result["latest_comments"])]
            latest = " ".join(said[-1].split()[:30])
            # A number that the text mentions in passing is not one of the summary's sources.
            about = re.sub(r"#(?=\d)", "no. ", f"{result['title']}. Latest: {latest}")
            yield f"- #{result['number']} ({result['state']}) {about}", c
        else:
            yield f"Posted as summary {result['summary_number']}.", c
