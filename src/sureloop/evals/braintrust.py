"""An eval as Braintrust experiments."""

from contextlib import suppress
from functools import partial

from sureloop.errors import UnknownRun
from sureloop.evals.results import Eval
from sureloop.lowlevel import StoreSpec, check_types, invoke, open_store, read_run


async def to_braintrust(
    result: Eval, store: StoreSpec = None, *, project: str | None = None, content: bool = False
) -> dict[str, str]:
    """Send one experiment for each variant, and return their addresses. Text needs `content`."""
    from sureloop.tracing import Row, send_experiment

    check_types(result=(result, Eval), project=(project, str | None), content=(content, bool))
    store, urls = open_store(store), {}
    for variant, model in result.variants.items():
        rows = []
        for trial in (t for case in result.cases for t in result.trials_of(variant, case)):
            runs = []
            with suppress(UnknownRun):  # Deleted since. Its scores still stand.
                runs = [await read_run(store, run_id) for run_id in trial.runs]
            case = result.cases[trial.case]
            rows.append(
                Row(
                    case=trial.case,
                    scores={name: score.value for name, score in trial.scores.items()},
                    runs=runs,
                    expected=case.expected,
                    error=trial.error,
                    metadata={"trial": trial.number, "tags": list(case.tags)},
                )
            )
        about = {"eval": result.id, "suite": result.suite, "variant": variant, "model": model}
        name = f"{result.suite} {variant} {result.id}"
        send = partial(
            send_experiment, name, rows, project=project, metadata=about, content=content
        )
        urls[variant] = await invoke(send)
    return urls
