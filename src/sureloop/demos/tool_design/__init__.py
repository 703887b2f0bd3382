"""An experiment: the support desk's four purpose-built tools against four generic wrappers."""

from sureloop import Limits
from sureloop.demos import support
from sureloop.demos.tool_design import generic
from sureloop.demos.tool_design.cases import cases, state
from sureloop.evals import Suite
from sureloop.models import Model, Planner

NAME = "tool-design"
# Both sides get these. A reply that never ends would hold a small machine for minutes.
SETTINGS = {"temperature": 0, "max_tokens": 500}
LIMITS = Limits(steps=10, seconds=1800)


def suite(model: Model | str) -> Suite:
    """The two tool sets on `model`, and two baselines that use no model and no tool."""
    desk = support.agent.using(model=model, limits=LIMITS)
    variants = {
        "purpose-built": desk,
        "generic": desk.using(tools=generic.TOOLS),
        "echo": desk.using(model=Planner(lambda request: request.text)),
        "do-nothing": desk.using(model=Planner(lambda _: "OK.")),
    }
    return Suite(NAME, variants, cases(), world=support.Desk.create, state=state)
