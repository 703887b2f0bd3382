"""Running every trial of a suite, and going on where an eval was interrupted."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from sureloop import Agent, clock
from sureloop.errors import RunBusy, UsageError
from sureloop.evals.results import CaseInfo, Eval, Trial
from sureloop.evals.storage import latest_eval, save_eval, save_trial
from sureloop.evals.suite import Suite
from sureloop.evals.trial import abandon, run_trial
from sureloop.lowlevel import (
    MAX_ID_CHARS,
    Claim,
    Query,
    Store,
    StoreSpec,
    check_types,
    invoke,
    open_store,
    sync_twin,
)
from sureloop.models import name_of

MAX_ERRORS_IN_A_ROW = 10  # Then the rest of a variant's trials wait for the next attempt.


async def evaluate(
    suite: Suite,
    *,
    trials: int | None = None,
    concurrency: int = 4,
    store: StoreSpec = None,
    fresh: bool = False,
    on_start: Callable[[Eval], Any] | None = None,
    on_trial: Callable[[Trial], Any] | None = None,
) -> Eval:
    """Run and store each trial, one variant after another.

    Unless `fresh`, an unfinished eval of the very same suite continues: trials that it lacks, or
    that ended in an error, are run. `on_start` gets the eval with the trials that it keeps.
    """
    check_types(
        suite=(suite, Suite),
        fresh=(fresh, bool),
        on_start=(on_start, Callable | None),
        on_trial=(on_trial, Callable | None),
    )
    suite.check()
    trials = suite.trials if trials is None else trials
    for name, count in {"trials": trials, "concurrency": concurrency}.items():
        if type(count) is not int or count < 1:
            raise UsageError(f"{name} is a whole number, 1 or more.")
    store = next(iter(suite.variants.values())).store if store in (None, "") else open_store(store)
    result, claim = await _open(suite, trials, store, fresh)
    done = {(t.variant, t.case, t.number): t for t in result.trials}

    async def run_variant(variant: str, agent: Agent[Any]) -> None:
        tag, errors = f"eval {result.id} ", 0
        for status in ("running", "waiting"):  # Left by a process that was killed.
            for run in await store.find(Query(agent=agent.name, status=status, any_sandbox=True)):
                if run.conversation and run.conversation.startswith(tag):
                    await abandon(agent, run.conversation)
        todo = ((case, n) for case in suite.cases for n in range(1, trials + 1))

        async def work() -> None:
            nonlocal errors
            for case, number in todo:
                if (variant, case.id, number) in done or errors >= MAX_ERRORS_IN_A_ROW:
                    continue
                blank = Trial(variant=variant, case=case.id, number=number)
                trial = await run_trial(suite, agent, case, blank, tag)
                errors = errors + 1 if trial.error else 0
                done[variant, case.id, number] = trial
                await save_trial(store, result.id, trial)
                if on_trial:
                    await invoke(on_trial, trial)

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, trials * len(suite.cases))):
                    workers.create_task(work())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    try:
        if on_start:
            await invoke(on_start, result)
        for variant, agent in suite.variants.items():
            # Under its own name, a server would take up a trial's run and drive it on real data.
            name = f"eval:{suite.name}:{variant}"[:MAX_ID_CHARS]
            await run_variant(
                variant, agent.using(name=name, store=store, origin={}, on_pending=None)
            )
    finally:
        await claim.release()
    return replace(result, trials=tuple(done.values()))


evaluate_sync = sync_twin(evaluate)


async def _open(suite: Suite, trials: int, store: Store, fresh: bool) -> tuple[Eval, Claim]:
    fingerprint = suite.fingerprint(trials)
    last = None if fresh else await latest_eval(store, fingerprint)
    if last and not last.complete:
        with suppress(RunBusy):  # It is not interrupted, but still going elsewhere.
            claim = await store.claim(f"eval {last.id}")
            return replace(last, trials=tuple(t for t in last.trials if not t.error)), claim
    result = Eval(
        id=secrets.token_hex(6),
        suite=suite.name,
        created=clock.now(),
        variants={name: name_of(agent.model) for name, agent in suite.variants.items()},
        cases={
            c.id: CaseInfo(c.request, c.tags, to_jsonable_python(c.expected, fallback=repr))
            for c in suite.cases
        },
        scorers=tuple(suite.scorers),
        trials_per_case=trials,
        fingerprint=fingerprint,
    )
    claim = await store.claim(f"eval {result.id}")
    await save_eval(store, result)
    return result, claim
