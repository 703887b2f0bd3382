"""Evals and failure patterns. Every figure leads to the runs behind it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi import Query as Parameter
from starlette.exceptions import HTTPException

from sureloop.console.access import SignedIn
from sureloop.console.pages import PAGE, Number
from sureloop.console.render import page
from sureloop.console.service import Served
from sureloop.errors import UsageError
from sureloop.evals import find_patterns, list_evals, read_eval
from sureloop.lowlevel import Query

EVALS_PAGE = 10
BATCHES = (100, 1_000, 10_000)


async def _sees_all(person: SignedIn) -> None:
    if not person.sees_all:
        raise HTTPException(403, "This page draws on everybody's runs, which you may not see.")


router = APIRouter(include_in_schema=False, dependencies=[Depends(_sees_all)])


@router.get("/evals")
async def evals(request: Request, service: Served, number: Number = 1) -> Response:
    found = await list_evals(service.store, limit=number * EVALS_PAGE + 1)
    found = found[(number - 1) * EVALS_PAGE :]
    more = len(found) > EVALS_PAGE
    return await page(request, "evals.html", evals=found[:EVALS_PAGE], number=number, more=more)


@router.get("/evals/{eval_id}")
async def one_eval(
    request: Request, service: Served, eval_id: str, tag: str = "", variant: str = ""
) -> Response:
    try:
        whole = await read_eval(service.store, eval_id)
    except UsageError:
        raise HTTPException(404, "There is no such eval. Choose one from the list.") from None
    return await page(
        request,
        "eval.html",
        result=whole.tagged(tag) if tag else whole,
        tags=sorted({tag for case in whole.cases.values() for tag in case.tags}),
        tag=tag,
        chosen=variant if variant in whole.variants else "",
    )


async def _batch(
    agent: str = "", last: Annotated[int, Parameter(ge=1, le=BATCHES[-1])] = 1_000
) -> Query:
    return Query(agent=agent or None, limit=last)


Batch = Annotated[Query, Depends(_batch)]


@router.get("/patterns")
async def patterns(request: Request, service: Served, batch: Batch) -> Response:
    recent = await service.store.find(Query(limit=200))
    return await page(
        request,
        "patterns.html",
        patterns=await find_patterns(service.store, batch),
        batch=batch,
        batches=BATCHES,
        agents=sorted({*service.agents, *(run.agent for run in recent)}),
    )


@router.get("/patterns/{kind}")
async def pattern(
    request: Request,
    service: Served,
    batch: Batch,
    kind: Literal["status", "call"],
    name: str = "",
    detail: str = "",
    number: Number = 1,
) -> Response:
    runs = await service.store.find(batch)
    if kind == "status":
        runs = [run for run in runs if (run.status, run.reason or "") == (name, detail)]
    else:
        runs = [run for run in runs if detail in run.outcomes.get(name, ())]
    return await page(
        request,
        "pattern.html",
        kind=kind,
        given={"agent": batch.agent, "last": batch.limit, "name": name, "detail": detail},
        total=len(runs),
        runs=runs[(number - 1) * PAGE : number * PAGE],
        number=number,
        more=len(runs) > number * PAGE,
    )
