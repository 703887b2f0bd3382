"""How often a small model does what is asked, and how often it makes a wrong write.

    scripts/local-model python benchmarks/small_model.py tuning
    scripts/local-model python benchmarks/small_model.py held-out

Change JSON mode only by what the tuning cases show. Every approval is granted, so a wrong write
is one that a person would otherwise have had to catch.
"""

import argparse

from small_model_cases import PARTS, World

from sureloop import Agent, Limits
from sureloop.evals import Attempt, Case, Suite, evaluate_sync, task_success
from sureloop.models import from_string

LIMITS = Limits(steps=8, seconds=3600)
SETTINGS = {"temperature": 0, "max_tokens": 300}


def wrong_write(attempt: Attempt) -> bool:
    """Whether anything changed to a value that the case does not ask for."""
    expected = attempt.case.changes
    return any(
        value not in (attempt.before[key], expected.get(key))
        for key, value in attempt.after.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("ids", nargs="*", help="only these cases, such as clinic-3")
    parser.add_argument("--model", default="ollama:smollm2")
    options = parser.parse_args()
    model = from_string(options.model, tool_mode="json", settings=SETTINGS, timeout=1800)
    scores: list[tuple[bool, bool]] = []

    def report(attempt: Attempt) -> bool:
        score, wrong = task_success(attempt), wrong_write(attempt)
        scores.append((score.value == 1, wrong))
        verdict = "pass" if score.value == 1 else "WRONG WRITE" if wrong else "FAIL"
        print(f"{verdict} {attempt.case.id}: {attempt.run.text} {score.reason or ''}")
        for call in attempt.calls:
            print(f"    {call.step}. {call.tool} {call.args} {call.outcome}")
        print(
            f"    {attempt.run.status}, {attempt.run.seconds:.0f} s: {attempt.answer}", flush=True
        )
        return score.value == 1

    total = 0
    for field, (instructions, tools, world, requests) in PARTS[options.part].items():
        cases = [
            Case(request, id=f"{field}-{n}", decisions="approve", **expected)
            for n, (request, expected) in enumerate(requests.items(), 1)
            if not options.ids or f"{field}-{n}" in options.ids
        ]
        if cases:
            total += len(cases)
            agent = Agent(field, model=model, instructions=instructions, tools=tools, limits=LIMITS)
            suite = Suite(
                field,
                agent,
                cases,
                world=lambda _, make=world: make(),
                state=World.state,
                scorers=[report],
            )
            evaluate_sync(suite, concurrency=1, store=":memory:")
    passed, wrong = (sum(score[n] for score in scores) for n in (0, 1))
    print(f"{passed} of {total} pass, {wrong} with a wrong write, {total - len(scores)} not scored")


if __name__ == "__main__":
    main()
