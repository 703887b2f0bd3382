"""`sureloop eval`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from sureloop.cli.agents import existing_store, traced
from sureloop.cli.options import Exit, JsonOpt, RunArg, StoreOpt, TraceContentOpt, TraceOpt
from sureloop.cli.output import console, note, say, say_json
from sureloop.cli.reopen import look_up
from sureloop.errors import SureloopError, UsageError
from sureloop.lowlevel import Query, Store, open_store, read_run, run_sync

if TYPE_CHECKING:
    from sureloop.evals import Eval, Trial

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
    from sureloop.cli.eval_suites import load_suite, narrowed, read_baseline, shortfalls
    from sureloop.evals import evaluate

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise UsageError("--fail-under is a rate from 0 to 1, such as 0.9.")
    suite = narrowed(load_suite(spec, models or []), tag, cases, variants)
    if trace != "braintrust":  # That gets whole experiments, afterwards.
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
        note("Some trials have no score. Mend the cause, and run this again to continue.")
        raise typer.Exit(Exit.HALTED)
    if failures := list(shortfalls(result, fail_under, earlier)):
        for line in failures:
            note(("Failed: ", "bold red"), line)
        raise typer.Exit(Exit.DIFFERS)


@contextmanager
def _progress() -> Iterator[dict[str, Any]]:
    """A bar on a terminal, and otherwise a line for each tenth."""
    from rich import progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    bar = progress.Progress(
        *columns, console=console(sys.stderr), transient=True, disable=not sys.stderr.isatty()
    )
    task, done, planned = bar.add_task("", total=None), 0, 0

    async def on_start(result: "Eval") -> None:
        nonlocal done, planned
        done, planned = len(result.trials), result.planned
        bar.update(task, total=planned, completed=done)
        if done:
            note(f"Continuing eval {result.id} at {done} of {planned}. --fresh starts anew.")

    async def on_trial(_: "Trial") -> None:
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


def _present(result: "Eval", chart: Path | None, as_json: bool) -> None:
    from sureloop.cli.eval_views import say_eval
    from sureloop.evals.chart import svg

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


def _to_braintrust(result: "Eval", store: Store, content: bool) -> None:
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
    from sureloop.cli.eval_suites import check_known
    from sureloop.evals import read_eval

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
    from sureloop.cli.eval_views import say_evals
    from sureloop.evals import list_evals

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
    from sureloop.evals.cases import Case, append_case

    place = existing_store(store)
    turns = [look_up(place, run_id).run]
    if turns[0].conversation:
        ids = [run.id for run in run_sync(place.find(Query(conversation=turns[0].conversation)))]
        earlier = reversed(ids[ids.index(turns[0].id) + 1 :])
        turns = [*(run_sync(read_run(place, turn)) for turn in earlier), *turns]
    case = Case.from_runs(*turns)
    append_case(to, case)
    say(f"Added case {case.id} to {to}. It expects what the run did: edit what should differ.")
