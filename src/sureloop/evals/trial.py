"""One trial: a fresh world, the turns with their scripted decisions, and the scores."""

import asyncio
import copy
import inspect
import secrets
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from sureloop import Agent, Run
from sureloop.errors import StoreError, SureloopError, UsageError, describe
from sureloop.evals.cases import DECIDES, Case, ScriptedDecision
from sureloop.evals.results import Score, Trial
from sureloop.evals.scorers import Attempt
from sureloop.evals.suite import Suite
from sureloop.events import Admitted, Corrected, Pending
from sureloop.lowlevel import Query, has_approved, invoke
from sureloop.models import Usage
from sureloop.text import shorten

_OUTAGES = ("model_unavailable", "model_error")
_KEPT_CHARS = 2000  # Of an answer or a reason. The run has the whole answer.


async def run_trial(suite: Suite, agent: Agent[Any], case: Case, trial: Trial, tag: str) -> Trial:
    """Fill in `trial`. Its runs are in a conversation whose name starts with `tag`."""
    conversation = f"{tag}{secrets.token_hex(6)}"
    try:
        async with _fresh_world(case.world or suite.world, agent.deps) as world:
            before = await _state(suite, world)
            runs = await _play(agent.using(deps=world, sandbox=conversation), case, conversation)
            attempt = Attempt(case, runs, world, before, await _state(suite, world))
            trial = _measured(trial, attempt)
            if (outage := _outage(attempt.run)) and case.status != "failed":
                return replace(trial, error=outage)
            return await _scored(suite, trial, attempt)
    except StoreError:
        raise
    except Exception as error:
        said = str(error) if isinstance(error, SureloopError) else f"Raised {describe(error)}."
        return replace(trial, error=said)
    finally:
        await asyncio.shield(abandon(agent, conversation))


async def abandon(agent: Agent[Any], conversation: str) -> None:
    """A trial's world is gone, so nobody should be asked to decide on its runs."""
    for run in await agent.store.find(
        Query(conversation=conversation, top_level=True, any_sandbox=True)
    ):
        if run.status in ("running", "waiting"):
            await agent.cancel(run.id, by="eval")


@asynccontextmanager
async def _fresh_world(make: Callable[[Path], Any] | None, deps: Any) -> AsyncIterator[Any]:
    if make is None:
        yield deps
        return
    with tempfile.TemporaryDirectory(prefix="sureloop-eval-") as name:
        if inspect.isasyncgenfunction(make):
            async with asynccontextmanager(make)(Path(name)) as world:
                yield world
        elif inspect.isgeneratorfunction(make):
            with contextmanager(make)(Path(name)) as world:
                yield world
        else:
            yield await invoke(make, Path(name))


async def _state(suite: Suite, world: Any) -> Mapping[str, Any]:
    state = await invoke(suite.state, world) if suite.state else {}
    if not isinstance(state, Mapping):
        raise UsageError(f"The suite's state gave {type(state).__name__}. Return a dict.")
    return copy.deepcopy(dict(state))  # It may be the world's own dict, which the tools change.


async def _play(agent: Agent[Any], case: Case, conversation: str) -> tuple[Run[Any], ...]:
    standing = isinstance(case.decisions, str)
    script = deque([case.decisions] if isinstance(case.decisions, str) else case.decisions)
    runs = []
    for text in case.request:
        options: dict[str, Any] = {"metadata": case.metadata, "untrusted": case.untrusted}
        run = await agent.run(text, user=case.user, conversation=conversation, **options)
        while run.status == "waiting" and script:
            decision = ScriptedDecision.read(script[0])
            if run.pending[0].kind not in DECIDES[decision.verb]:
                break
            if not standing or decision.verb == "steer":
                script.popleft()
            before, run = run, await _decide(agent, run, decision, case.by)
            if run == before:  # The same person cannot make up a quorum.
                break
        runs.append(run)
        if run.status != "done":
            break
    return tuple(runs)


async def _decide(
    agent: Agent[Any], run: Run[Any], decision: ScriptedDecision, by: str
) -> Run[Any]:
    item, verb = run.pending[0], decision.verb
    # If the case names nobody, each further approval of a quorum is by one more person.
    by = decision.by or (f"{by} {len(item.approved_by) + 1}" if has_approved(by, item) else by)
    if verb in ("approve", "always"):
        edit = decision.value if isinstance(decision.value, dict) else None
        return await agent.approve(run.id, item.id, by=by, args=edit, always=verb == "always")
    if verb == "reject":
        return await agent.reject(run.id, item.id, by=by, reason=decision.text)
    if verb == "answer":
        return await agent.answer(run.id, item.id, decision.text, by=by)
    if verb == "steer":
        return await agent.steer(run.id, decision.text, by=by)
    if verb in ("complete", "fail"):
        result, error = (decision.value, None) if verb == "complete" else (None, decision.text)
        return await agent.complete(_key_of(run, item), result, error=error)
    return await agent.settle(run.id, item.id, happened=verb == "happened", by=by)


def _key_of(run: Run[Any], item: Pending) -> str:
    events = (event for member in run.tree() for event in member.events)
    return next(e.key for e in events if isinstance(e, Admitted) and e.call == item.call)


def _outage(run: Run[Any]) -> str | None:
    if run.reason in _OUTAGES:
        return run.detail or run.reason
    if run.reason == "seconds" and not run.steps:
        return f"The model gave no reply in {run.limits.seconds:g} s."
    return next(filter(None, map(_outage, run.children)), None)


def _measured(trial: Trial, attempt: Attempt) -> Trial:
    runs = attempt.runs
    invalid = sum(call.outcome in ("invalid", "unknown_tool") for call in attempt.calls)
    corrected = sum(isinstance(event, Corrected) for run in runs for event in run.events)
    return replace(
        trial,
        runs=tuple(run.id for run in runs),
        status=attempt.run.status,
        answer=shorten(attempt.answer, _KEPT_CHARS),
        steps=sum(run.steps for run in runs),
        invalid_calls=invalid + corrected,
        usage=sum((run.usage for run in runs), Usage()),
        seconds=sum(run.seconds for run in runs),
    )


async def _scored(suite: Suite, trial: Trial, attempt: Attempt) -> Trial:
    scores: dict[str, Score] = {}
    for name, scorer in suite.scorers.items():
        given = await invoke(scorer, attempt)
        if given is None and scores:
            continue
        score = given if isinstance(given, Score) else Score(given)
        if not isinstance(score.value, Real) or not 0 <= score.value <= 1:
            gave = shorten(repr(score.value), 80)
            raise UsageError(f"Scorer {name} gave {gave}. Return a bool or a number from 0 to 1.")
        scores[name] = Score(float(score.value), shorten(str(score.reason), _KEPT_CHARS))
    passed = next(iter(scores.values())).value >= suite.pass_mark
    return replace(trial, scores=scores, passed=passed)
