"""A small agent to evaluate. Its planner obeys requests such as "refund A-1 500; say Done"."""

from sureloop import Agent, Context, NotFound, ask_person, tool
from sureloop.evals import Case, Suite, evaluate_sync
from sureloop.models import Planner, call


@tool(effect="read")
def look(ctx: Context, order: str) -> str:
    """Look an order up."""
    if order not in ctx.deps:
        raise NotFound(f"There is no order {order}.")
    return f"{order} was shipped on 2026-03-05, and cost $1,200."


@tool(effect="write")
def refund(ctx: Context, order: str, cents: int) -> str:
    """Refund an order."""
    ctx.deps[order] += cents
    return f"Refunded {order}."


def obey(request):
    verb, _, rest = request.text.split("; ")[len(request.calls)].partition(" ")
    match verb, rest.split():
        case "look", [order]:
            return call("look", order=order)
        case "refund", [order, cents]:
            return call("refund", order=order, cents=int(cents) if cents.isdigit() else cents)
        case "ask", _:
            return call("ask_person", question=rest)
        case "repeat", _:
            return request.calls[-1].result
    return rest


agent = Agent("shop", model=Planner(obey), tools=[look, refund, ask_person])


def suite_of(*cases, agent=agent, **options):
    options = {"world": lambda folder: {"A-1": 0, "A-2": 0}, "state": lambda deps: deps} | options
    return Suite("shop", agent, cases, **options)


def trial_of(request, *, agent=agent, suite=None, **expected):
    made = suite_of(Case(request, **expected), agent=agent, **suite or {})
    return evaluate_sync(made, store=":memory:").trials[0]


def saying(answer, first=()):
    """An agent whose answer is not in the request."""
    return agent.using(model=Planner(lambda r: answer if r.calls or not first else first))
