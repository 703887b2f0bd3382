"""`sureloop eval`."""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from sureloop import SureloopError, UsageError
from sureloop.cli.loading import PLANNER, existing_store, load_object, look_up, traced
from sureloop.cli.options import Exit, JsonOpt, RunArg, StoreOpt, TraceContentOpt, TraceOpt
from sureloop.cli.output import console, note, say, say_json
from sureloop.cli.tables import say_eval, say_evals
from sureloop.evals import Eval, Suite, Trial, evaluate, list_evals, read_eval
from sureloop.evals.cases import Case, append_case
from sureloop.evals.chart import svg
from sureloop.lowlevel import Query, Store, open_store, read_run, run_sync
from sureloop.models import from_environment, from_string

TOOL_DESIGN = "tool-design"


class _RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["run", *args]
        return super().parse_args(ctx, args)


eval_ = typer.Typer(
    cls=_RunByDefault,
    no_args_is_help=True,
    help="Score an agent on what it really does.\n\n"
    "`eval SUITE` is short for `eval run SUITE`. For its options, see `eval run --help`.",
)

TagOpt = Annotated[str | None, Option("--tag", metavar="TAG", help="Only cases with this tag.")]
ChartOpt = Annotated[
    Path | None, Option("--chart", metavar="FILE", help="Draw the pass rates as SVG.")
]


@eval_.command()
def run(
    spec: Annotated[
        str, Argument(metavar="SUITE", help=f"module:attr, file.py:attr, or {TOOL_DESIGN}.")
    ],
    models: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="MODEL", help="provider:name. Repeat it to compare."),
    ] = None,
    trials: Annotated[int | None, Option(min=1, help="Trials for each case.")] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help=f"Trials at a time: 4, or 1 for {TOOL_DESIGN}.")
    ] = None,
    tag: TagOpt = None,
    cases: Annotated[
        list[str] | None, Option("--case", metavar="ID", help="Only this case. Repeatable.")
    ] = None,
    variants: Annotated[
        list[str] | None, Option("--variant", metavar="NAME", help="Only this one. Repeatable.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Do not continue an unfinished eval.")] = False,
    fail_under: Annotated[
        float | None, Option(metavar="RATE", help="Exit 1 under this pass rate, from 0 to 1.")
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="EVAL", help="Exit 1 if worse than this eval: an id, or a file of --json."),
    ] = None,
    chart: ChartOpt = None,
    store: StoreOpt = None,
    trace: TraceOpt = None,
    trace_content: TraceContentOpt = False,
    as_json: JsonOpt = False,
) -> None:
    """Run a suite's cases, and store the results."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise UsageError("--fail-under is a rate from 0 to 1, such as 0.9.")
    suite = narrowed(load_suite(spec, models or []), tag, cases, variants)
    if trace != "braintrust":  # Braintrust gets whole experiments afterwards instead.
        suite.variants = {n: traced(a, trace, trace_content) for n, a in suite.variants.items()}
    place = open_store(store) if store else next(iter(suite.variants.values())).store
    earlier = read_baseline(baseline, place, suite) if baseline else None
    with _progress() as hooks:
        at_once = concurrency or (1 if spec == TOOL_DESIGN else 4)
        result = run_sync(
            evaluate(suite, trials=trials, concurrency=at_once, store=place, fresh=fresh, **hooks)
        )
    _present(result, chart, as_json)
    if trace == "braintrust":
        _to_braintrust(result, place, trace_content)
    if not result.complete:
        note("Some trials have no score. Fix the cause, and run this again to continue.")
        raise typer.Exit(Exit.HALTED)
    if failures := list(shortfalls(result, fail_under, earlier)):
        for line in failures:
            note(("Failed: ", "bold red"), line)
        raise typer.Exit(Exit.CHECK_FAILED)


@contextmanager
def _progress() -> Iterator[dict[str, Any]]:
    """A bar on a terminal, and otherwise a line for each tenth."""
    from rich import progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    bar = progress.Progress(
        *columns, console=console(sys.stderr), transient=True, disable=not sys.stderr.isatty()
    )
    task, done, planned = bar.add_task("", total=None), 0, 0

    async def on_start(result: Eval) -> None:
        nonlocal done, planned
        done, planned = len(result.trials), result.planned
        bar.update(task, total=planned, completed=done)
        if done:
            note(f"Continuing eval {result.id} at {done} of {planned}. --fresh starts again.")

    async def on_trial(_: Trial) -> None:
        nonlocal done
        done += 1
        bar.advance(task)
        if bar.disable and planned > 20 and done * 10 // planned > (done - 1) * 10 // planned:
            note(f"{done} of {planned} trials")

    try:
        with bar if not bar.disable else nullcontext():
            yield {"on_start": on_start, "on_trial": on_trial}
    except KeyboardInterrupt:
        note(f"Interrupted at {done} of {planned} trials. Run this again to continue.")
        raise typer.Exit(Exit.INTERRUPTED) from None


def _present(result: Eval, chart: Path | None, as_json: bool) -> None:
    if as_json:
        say_json(result.to_dict())
    else:
        say_eval(result)
    try:
        if chart:
            chart.write_text(svg(result), "utf-8")
    except OSError as error:
        again = f"sureloop eval show {result.id} --chart FILE"
        raise UsageError(f"Cannot write {chart}: {error.strerror}. Try: {again}") from None


def _to_braintrust(result: Eval, store: Store, content: bool) -> None:
    from sureloop.evals.braintrust import to_braintrust

    try:
        for variant, url in run_sync(to_braintrust(result, store, content=content)).items():
            note(f"{variant} in Braintrust: {url}")
    except SureloopError as error:
        again = f"sureloop eval show {result.id} --trace braintrust"
        note(("Not sent to Braintrust: ", "yellow"), f"{error} To try again: {again}")


@eval_.command()
def show(
    eval_id: Annotated[str, Argument(metavar="EVAL", help="An eval's id, or a unique prefix.")],
    tag: TagOpt = None,
    chart: ChartOpt = None,
    store: StoreOpt = None,
    trace: Annotated[Literal["braintrust"] | None, Option(help="Send it as experiments.")] = None,
    trace_content: TraceContentOpt = False,
    as_json: JsonOpt = False,
) -> None:
    """Show a stored eval."""
    place = existing_store(store)
    result = run_sync(read_eval(place, eval_id))
    if tag:
        check_known("tag", [tag], [t for case in result.cases.values() for t in case.tags])
        result = result.tagged(tag)
    _present(result, chart, as_json)
    if trace:
        _to_braintrust(result, place, trace_content)


@eval_.command("list")
def list_(
    limit: Annotated[int, Option(min=1, help="How many.")] = 20,
    store: StoreOpt = None,
    as_json: JsonOpt = False,
) -> None:
    """List stored evals, newest first."""
    found = run_sync(list_evals(existing_store(store), limit=limit))
    if as_json:
        say_json([result.to_dict() for result in found])
    else:
        say_evals(found)


@eval_.command()
def add(
    run_id: RunArg,
    to: Annotated[Path, Option(metavar="FILE", help="JSON Lines to add it to.")] = Path(
        "cases.jsonl"
    ),
    store: StoreOpt = None,
) -> None:
    """Turn a real run into a case that expects the same calls."""
    place = existing_store(store)
    turns = [look_up(place, run_id).run]
    if turns[0].direct:
        raise UsageError(
            f"Run {turns[0].id} is one call with no model, so it has nothing to score."
        )
    if turns[0].conversation:
        ids = [
            run.id
            for run in run_sync(
                place.find(Query(conversation=turns[0].conversation, any_sandbox=True))
            )
        ]
        earlier = reversed(ids[ids.index(turns[0].id) + 1 :])
        turns = [*(run_sync(read_run(place, turn)) for turn in earlier), *turns]
    case = Case.from_runs(*(turn for turn in turns if not turn.direct))
    append_case(to, case)
    say(f"Added case {case.id} to {to}. It expects what the run did: edit what should differ.")


def load_suite(spec: str, models: list[str]) -> Suite:
    preset = os.environ.get("SURELOOP_MODEL")
    if spec == TOOL_DESIGN:
        from sureloop.demos import tool_design

        model = models[0] if models else preset or from_environment()
        if not model or model == PLANNER or models[1:]:
            raise UsageError(
                f"{TOOL_DESIGN} needs one real model, since rules would only do what they "
                "were written to do. Pass --model ollama:NAME, or set OPENAI_API_KEY."
            )
        return tool_design.suite(from_string(model, settings=tool_design.SETTINGS))
    found = load_object(spec, "suite")
    if not isinstance(found, Suite):
        raise UsageError(f"{spec} is a {type(found).__name__}. Name a Suite after the colon.")
    found.check()
    suite, agents = copy.copy(found), found.variants
    if len({id(agent.model) for agent in agents.values()}) > 1:
        if models:
            raise UsageError(f"The variants of {suite.name} have their own models. Omit --model.")
    elif models[1:]:
        suite.variants = {
            f"{name} on {model}" if len(agents) > 1 else model: agent.using(model=model)
            for name, agent in agents.items()
            for model in models
        }
    elif model := models[0] if models else preset:
        suite.variants = {name: agent.using(model=model) for name, agent in agents.items()}
    return suite


def narrowed(
    suite: Suite, tag: str | None, cases: list[str] | None, variants: list[str] | None
) -> Suite:
    check_known("tag", [tag] if tag else [], [t for case in suite.cases for t in case.tags])
    check_known("case", cases or [], [case.id for case in suite.cases])
    check_known("variant", variants or [], list(suite.variants))
    suite.cases = [c for c in suite.cases if tag in (None, *c.tags) and c.id in (cases or [c.id])]
    suite.variants = {name: suite.variants[name] for name in variants or suite.variants}
    return suite


def check_known(kind: str, wanted: list[str], known: list[str]) -> None:
    for name in set(wanted).difference(known):
        some = ", ".join(list(dict.fromkeys(known))[:20]) or "none"
        raise UsageError(f"There is no {kind} {name!r}. The suite has: {some}.")


def read_baseline(name: str, store: Store, suite: Suite) -> Eval:
    """Check the baseline before paying for trials. One with no case in common could never fail."""
    if name.isalnum() and not os.path.exists(name):
        earlier = run_sync(read_eval(store, name))
    else:
        try:
            earlier = Eval.from_json(Path(name).read_text("utf-8-sig"))
        except (OSError, UnicodeError, UsageError) as error:
            why = f"{error.strerror}." if isinstance(error, OSError) else "Make it with --json."
            raise UsageError(f"Cannot read the baseline {name}. {why}") from None
    ids, scored = {case.id for case in suite.cases}, [t for t in earlier.trials if not t.error]
    bases = {_base_of(variant, earlier) for variant in suite.variants}
    if not any(trial.case in ids and trial.variant in bases for trial in scored):
        raise UsageError(f"The baseline {name} scored none of these cases for these variants.")
    return earlier


def _base_of(variant: str, earlier: Eval) -> str:
    return next(iter(earlier.variants)) if len(earlier.variants) == 1 else variant


def shortfalls(result: Eval, least: float | None, earlier: Eval | None) -> Iterator[str]:
    for variant in result.variants:
        rate = result.stats(variant).rate or 0
        if least is not None and rate < least - 1e-9:
            yield f"{variant} passed {rate:.1%}, under {least:.1%}."
        if earlier and (base := _base_of(variant, earlier)) in earlier.variants:
            change = result.compare(variant, base, earlier)
            note(str(change))
            if change.broken:
                yield f"{variant} no longer passes {', '.join(change.broken)}."
            elif len(change.worse) > len(change.better) and not change.within_noise:
                yield f"{variant} is worse than the baseline, beyond noise."
