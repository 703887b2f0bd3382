"""Evals and failure patterns. Every figure leads to the runs behind it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi import Query as Parameter
from starlette.exceptions import HTTPException

from sureloop.console.access import SignedIn
from sureloop.console.render import live, page
from sureloop.console.runs import PAGE, Number
from sureloop.console.service import Served
from sureloop.evals import Comparison, Eval, Trial, find_patterns, storage
from sureloop.evals.patterns import group_runs
from sureloop.lowlevel import Query, Store

EVALS_PAGE = 10
BATCHES = (100, 1_000, 10_000)


@dataclass
class Report:
    """An eval, with how far it has come and the earlier one that it is compared with."""

    result: Eval
    progress: storage.Progress
    previous: Eval | None

    @staticmethod
    async def of(store: Store, head: Eval, heads: list[Eval], tag: str = "") -> "Report":
        whole = await storage.with_trials(store, head)
        progress = await storage.progress_of(store, whole)
        previous = await storage.previous_eval(store, whole, heads)
        if tag:
            whole, previous = whole.tagged(tag), previous and previous.tagged(tag)
        return Report(whole, progress, previous)

    @property
    def changes(self) -> dict[str, Comparison]:
        changes = self.result.changes_since(self.previous) if self.previous else []
        return {change.variant: change for change in changes}

    @property
    def left_out(self) -> int:
        """How many cases of the earlier eval this one does not have."""
        return len(self.previous.cases.keys() - self.result.cases.keys()) if self.previous else 0

    def cases(self, variants: list[str]) -> list[tuple[str, dict[str, list[Trial]]]]:
        """Each case with its trials: those that got worse, then failures, errors and the rest."""
        worse = {c for v, change in self.changes.items() if v in variants for c in change.worse}

        def rank(case: str) -> tuple[bool, bool, bool]:
            trials = [t for variant in variants for t in self.result.trials_of(variant, case)]
            failed = any(not t.passed and not t.error for t in trials)
            return case not in worse, not failed, not any(t.error for t in trials)

        return [
            (case, {variant: self.result.trials_of(variant, case) for variant in variants})
            for case in sorted(self.result.cases, key=rank)
        ]


async def _sees_all(person: SignedIn) -> None:
    if not person.sees_all:
        raise HTTPException(403, "This page draws on everybody's runs, which you may not see.")


router = APIRouter(dependencies=[Depends(_sees_all)])


@router.get("/evals")
async def evals(request: Request, service: Served, number: Number = 1) -> Response:
    heads, damaged = await storage.read_heads(service.store)
    shown = heads[(number - 1) * EVALS_PAGE : number * EVALS_PAGE]
    reports = [await Report.of(service.store, head, heads) for head in shown]
    more = len(heads) > number * EVALS_PAGE
    return await page(
        request, "evals.html", reports=reports, damaged=damaged, number=number, more=more
    )


@router.get("/evals/{eval_id}")
async def one_eval(
    request: Request, service: Served, eval_id: str, tag: str = "", variant: str = ""
) -> Response:
    heads, damaged = await storage.read_heads(service.store)
    found = [head for head in heads if head.id.startswith(eval_id)]
    if eval_id in damaged:
        raise HTTPException(409, "This eval's record is damaged. Run its suite again.")
    if len(found) != 1:
        raise HTTPException(404, "There is no such eval. Choose one from the list.")
    tags = sorted({name for case in found[0].cases.values() for name in case.tags})
    tag = tag if tag in tags else ""
    report = await Report.of(service.store, found[0], heads, tag)
    if report.progress == "running" or "sureloop-seen" in request.headers:
        await live(request, report.progress, len(report.result.trials))
    chosen = variant if variant in report.result.variants else ""
    return await page(request, "eval.html", report=report, tags=tags, tag=tag, chosen=chosen)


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
    groups = await group_runs(service.store, batch)
    if kind == "status":
        runs = groups.by_status.get((name, detail or None), [])
    else:
        runs = list(groups.by_call.get((name, detail), {}).values())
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
