"""Evals in a store, beside the runs. An eval's trials are a collection of records of their own."""

from dataclasses import replace
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from sureloop import Run
from sureloop.errors import RunBusy, StoreError, UsageError
from sureloop.evals.results import MIN_SCORED, Eval, Trial
from sureloop.lowlevel import Store, StoreSpec, check_types, open_store
from sureloop.text import dumps

T = TypeVar("T")
Progress = Literal["complete", "running", "interrupted", "partial"]

_EVALS = "evals"
_EVAL, _TRIAL = TypeAdapter(Eval), TypeAdapter(Trial)
_LOOK_BACK = 5  # How many earlier evals of a suite are tried for a comparison.


async def save_eval(store: Store, result: Eval) -> None:
    await store.put(_EVALS, result.id, dumps(replace(result, trials=())).decode())


async def save_trial(store: Store, eval_id: str, trial: Trial) -> None:
    key = dumps([trial.variant, trial.case, trial.number]).decode()
    await store.put(f"eval {eval_id}", key, dumps(trial).decode())


async def list_evals(
    store: StoreSpec = None, *, suite: str | None = None, limit: int | None = None
) -> list[Eval]:
    """Stored evals with their trials, newest first. One that cannot be read is left out."""
    check_types(suite=(suite, str | None), limit=(limit, int | None))
    if limit is not None and limit < 0:
        raise UsageError("limit must be 0 or more.")
    store = open_store(store)
    heads, _ = await read_heads(store)
    found = [head for head in heads if suite in (None, head.suite)]
    return [await with_trials(store, head) for head in found[:limit]]


async def read_eval(store: StoreSpec, eval_id: str) -> Eval:
    """The stored eval whose id starts with `eval_id`."""
    check_types(eval_id=(eval_id, str))
    store = open_store(store)
    heads, damaged = await read_heads(store)
    found = [head for head in heads if eval_id and head.id.startswith(eval_id)]
    if not found and any(eval_id and key.startswith(eval_id) for key in damaged):
        raise StoreError(f"Eval {eval_id} in {store.place} is damaged. Restore a backup.")
    if len(found) != 1:
        count = "more than one" if found else "no"
        raise UsageError(f"There is {count} eval {eval_id!r} in {store.place}. Check the id.")
    return await with_trials(store, found[0])


async def latest_eval(store: Store, fingerprint: str) -> Eval | None:
    heads, _ = await read_heads(store)
    found = [head for head in heads if head.fingerprint == fingerprint]
    return await with_trials(store, found[0]) if found else None


async def previous_eval(store: Store, result: Eval, heads: list[Eval]) -> Eval | None:
    """The eval of the same suite to compare with.

    It is the latest one before `result` that scored most of its cases, so that a quick try of one
    case does not become the baseline. Failing that, it is the latest that shares any case.
    """
    older = heads[[head.id for head in heads].index(result.id) + 1 :]
    fallback = None
    for head in [head for head in older if head.suite == result.suite][:_LOOK_BACK]:
        earlier = await with_trials(store, head)
        scored = {trial.case for trial in earlier.trials if not trial.error} & result.cases.keys()
        if scored and result.changes_since(earlier):
            if len(scored) >= MIN_SCORED * len(result.cases):
                return earlier
            fallback = fallback or earlier
    return fallback


async def progress_of(store: Store, result: Eval) -> Progress:
    """An eval is "partial" if it came to its end with errors in place of some scores."""
    if result.complete:
        return "complete"
    try:
        claim = await store.claim(f"eval {result.id}")  # The process that runs it holds this.
    except RunBusy:
        return "running"
    await claim.release()
    return "interrupted" if len(result.trials) + result.damaged < result.planned else "partial"


async def trial_of(store: Store, run: Run[Any]) -> tuple[Eval, Trial | None] | None:
    """The eval that made a top-level run, if one did, and its trial once that has ended."""
    word, _, rest = (run.conversation or "").partition(" ")
    heads = (await read_heads(store))[0] if word == "eval" else []
    for head in heads:
        if rest.startswith(f"{head.id} "):
            result = await with_trials(store, head)
            return result, next((trial for trial in result.trials if run.id in trial.runs), None)
    return None


async def read_heads(store: Store) -> tuple[list[Eval], list[str]]:
    """Every eval without its trials, newest first, and the ids of those that cannot be read."""
    heads, damaged = await _read(store, _EVALS, _EVAL)
    return sorted(heads, key=lambda head: head.created, reverse=True), damaged


async def with_trials(store: Store, head: Eval) -> Eval:
    trials, damaged = await _read(store, f"eval {head.id}", _TRIAL)
    return replace(head, trials=tuple(trials), damaged=len(damaged))


async def _read(store: Store, collection: str, kind: TypeAdapter[T]) -> tuple[list[T], list[str]]:
    values, damaged = [], []
    for _, key, value in await store.records(collection):
        try:
            values.append(kind.validate_json(value))
        except ValidationError:
            damaged.append(key)
    return values, damaged
