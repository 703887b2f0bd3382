"""`sureloop report`."""

import gc
from datetime import datetime
from typing import Annotated

from typer import Option

from sureloop.cli.agents import existing_store
from sureloop.cli.options import JsonOpt, StoreOpt
from sureloop.cli.output import say_json
from sureloop.errors import UsageError
from sureloop.lowlevel import Query, run_sync


def report(
    agent: Annotated[str | None, Option(metavar="NAME", help="Only this agent's runs.")] = None,
    user: Annotated[str | None, Option(metavar="USER", help="Only this user's runs.")] = None,
    since: Annotated[datetime | None, Option(metavar="DATE", help="From this date on.")] = None,
    until: Annotated[datetime | None, Option(metavar="DATE", help="Before this date.")] = None,
    limit: Annotated[int | None, Option(min=1, max=10**9, help="Only the newest so many.")] = None,
    store: StoreOpt = None,
    as_json: JsonOpt = False,
) -> None:
    """Group runs by status, tool and outcome, to show what recurs."""
    from sureloop.cli.eval_views import say_patterns
    from sureloop.evals import find_patterns

    try:
        start, end = (moment.timestamp() if moment else None for moment in (since, until))
    except (ValueError, OverflowError):
        raise UsageError("That date is out of range. Give one such as 2026-01-31.") from None
    query = Query(agent=agent, user=user, since=start, until=end, limit=limit)
    gc.disable()  # Summaries hold no cycles, and looking for some would take half of the time.
    patterns = run_sync(find_patterns(existing_store(store), query))
    if as_json:
        say_json(patterns)
    else:
        say_patterns(patterns)
