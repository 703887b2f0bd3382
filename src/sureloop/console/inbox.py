"""The inbox: everything that waits for a person."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from sureloop import Run
from sureloop.console.access import SignedIn
from sureloop.console.cards import Kept, groups_of, progress, runs_of
from sureloop.console.render import live, page
from sureloop.console.runs import PAGE, Number
from sureloop.console.service import Served
from sureloop.errors import UnknownRun
from sureloop.lowlevel import Query

router = APIRouter()


@router.get("/")
async def inbox(
    request: Request, service: Served, person: SignedIn, number: Number = 1, kept: Kept = ()
) -> Response:
    query = Query(pending=True, limit=PAGE + 1, offset=(number - 1) * PAGE)
    found = await service.find(person, query)
    listed, roots = found[:PAGE], dict[str, Run[Any]]()

    async def load(run_ids: list[str]) -> None:
        for run_id in run_ids:
            with suppress(UnknownRun):  # It has been deleted meanwhile.
                if run_id not in roots:
                    root = await service.root(person, run_id)
                    roots[root.id] = root

    # A waiting run's row in the list is current, so most polls need read no events.
    current = [run for run in listed if run.status == "waiting"]
    covered = {run_id for run in current for run_id in (run.id, *(p.run_id for p in run.pending))}
    wanted = [*runs_of(kept), *(run.id for run in listed)]
    await load([run_id for run_id in wanted if run_id not in covered])
    rows = [(run.id, run.seq, [item.expired for item in run.pending]) for run in current]
    await live(request, rows, progress(roots.values()), len(found))

    await load([run.id for run in listed])
    position = {run.id: at for at, run in enumerate(listed)}
    groups = [
        group
        for root in sorted(roots.values(), key=lambda root: position.get(root.id, -1))
        for group in await groups_of(service, person, root, kept, timers=False)
    ]
    values: dict[str, Any] = {"groups": groups, "waiting": bool(listed), "more": len(found) > PAGE}
    return await page(request, "inbox.html", number=number, **values)
