"""Evals in a store, beside the runs. Each has a shelf of its own for its trials."""

from dataclasses import replace
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from sureloop.errors import StoreError, UsageError
from sureloop.evals.results import Eval, Trial
from sureloop.lowlevel import Store, StoreSpec, open_store
from sureloop.text import dumps

T = TypeVar("T")

_EVALS = "evals"
_EVAL, _TRIAL = TypeAdapter(Eval), TypeAdapter(Trial)


async def save_eval(store: Store, result: Eval) -> None:
    await store.put(_EVALS, result.id, dumps(replace(result, trials=())).decode())


async def save_trial(store: Store, eval_id: str, trial: Trial) -> None:
    key = dumps([trial.variant, trial.case, trial.number]).decode()
    await store.put(f"eval {eval_id}", key, dumps(trial).decode())


async def list_evals(
    store: StoreSpec = None, *, suite: str | None = None, limit: int | None = None
) -> list[Eval]:
    """Stored evals with their trials, newest first."""
    store = open_store(store)
    found = [head for head in await _heads(store) if suite in (None, head.suite)]
    return [await _with_trials(store, head) for head in found[:limit]]


async def read_eval(store: StoreSpec, eval_id: str) -> Eval:
    """The stored eval whose id starts with `eval_id`."""
    store = open_store(store)
    found = [head for head in await _heads(store) if eval_id and head.id.startswith(eval_id)]
    if len(found) != 1:
        count = "more than one" if found else "no"
        raise UsageError(f"There is {count} eval {eval_id!r} in {store.place}. Check the id.")
    return await _with_trials(store, found[0])


async def latest_eval(store: Store, fingerprint: str) -> Eval | None:
    found = [head for head in await _heads(store) if head.fingerprint == fingerprint]
    return await _with_trials(store, found[0]) if found else None


async def _heads(store: Store) -> list[Eval]:
    return sorted(await _read(store, _EVALS, _EVAL), key=lambda head: head.created, reverse=True)


async def _with_trials(store: Store, head: Eval) -> Eval:
    return replace(head, trials=tuple(await _read(store, f"eval {head.id}", _TRIAL)))


async def _read(store: Store, shelf: str, kind: TypeAdapter[T]) -> list[T]:
    try:
        return [kind.validate_json(value) for *_, value in await store.records(shelf)]
    except ValidationError:
        raise StoreError(f"An eval in {store.place} is damaged. Restore a backup.") from None
