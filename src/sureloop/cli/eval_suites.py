"""What an eval runs, and the bar that it must clear."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path

from sureloop.cli.agents import PLANNER
from sureloop.cli.loading import load_object
from sureloop.cli.output import note
from sureloop.demos import tool_design
from sureloop.errors import UsageError
from sureloop.evals import Eval, Suite, read_eval
from sureloop.lowlevel import Store, run_sync
from sureloop.models import from_environment, from_string


def load_suite(spec: str, models: list[str]) -> Suite:
    preset = os.environ.get("SURELOOP_MODEL")
    if spec == tool_design.NAME:
        model = models[0] if models else preset or from_environment()
        if not model or model == PLANNER or models[1:]:
            raise UsageError(
                f"{tool_design.NAME} needs one real model, since rules would only do what they "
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
    """Read before any trial is paid for. One that compares nothing could never fail."""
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
