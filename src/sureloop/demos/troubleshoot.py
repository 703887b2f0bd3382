"""The smallest useful agent: classify a Python problem, fetch its playbook, and finish."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sureloop import Agent, Limits, Run, tool
from sureloop.demos import Demo, Options
from sureloop.models import Model, Planner, Request, ToolCall, call

Category = Literal["network", "imports", "types", "general"]

SIGNS: dict[Category, str] = {
    "network": r"connect\w*|time ?out\w*|timed out|dns|ssl\w*|sockets?|proxy|https?"
    r"|httperror|urlerror|gaierror|readtimeout|network",
    "imports": r"import(?:s|ing|error)?|module\w*|pip|packag\w+|venv|virtualenv|wheel|dependenc\w+",
    "types": r"(?:type|value|attribute|key|index)error|nonetype|invalid literal|operand|wrong type",
}
PLAYBOOKS: dict[Category, list[str]] = {
    "network": [
        "Check the host, the port and any proxy settings.",
        "Try the same address with curl.",
        "Set a timeout, and retry only what is safe to repeat.",
    ],
    "imports": [
        "Print sys.executable to see which Python is running.",
        "Install the package with that Python: python -m pip install NAME.",
        "Look for a file of your own that has the module's name.",
    ],
    "types": [
        "Read the last line of the traceback.",
        "Print the type and repr of each value on the failing line.",
        "Convert or validate the value where it enters the program.",
    ],
    "general": [
        "Cut the program down to the smallest case that fails.",
        "Write down what you expected and what happened.",
        "Step through it with breakpoint().",
    ],
}


@tool(effect="read", timeout=5)
def classify_problem(problem: Annotated[str, Field(min_length=1)]) -> Category:
    """Find the category of a Python problem."""
    scores = {
        category: len(re.findall(rf"\b(?:{signs})\b", problem, re.IGNORECASE))
        for category, signs in SIGNS.items()
    }
    best = max(scores, key=lambda category: scores[category])
    return best if scores[best] else "general"


@tool(effect="read", timeout=5)
def get_playbook(category: Category) -> list[str]:
    """Get the steps to take for one category of problem."""
    return PLAYBOOKS[category]


class Advice(BaseModel):
    model_config = ConfigDict(extra="forbid")

    category: Category
    steps: list[str] = Field(min_length=1)


def from_the_playbook(run: Run[Any], advice: Advice) -> str | None:
    """Accept only advice that was really fetched."""
    fetched = [c.result for c in run.calls if c.tool == "get_playbook" and c.outcome == "ok"]
    if PLAYBOOKS[advice.category] not in fetched:
        return f"Call get_playbook for {advice.category} before you answer."
    if not set(advice.steps) <= set(PLAYBOOKS[advice.category]):
        return f"Those steps are not the playbook's. Use these: {PLAYBOOKS[advice.category]}"
    return None


def decide(request: Request) -> ToolCall | Advice:
    """Choose the next action from what has happened so far. A model does just this."""
    results = {c.tool: c.result for c in request.calls if c.outcome == "ok"}
    if "classify_problem" not in results:
        return call("classify_problem", problem=request.text)
    if "get_playbook" not in results:
        return call("get_playbook", category=results["classify_problem"])
    return Advice(category=results["classify_problem"], steps=results["get_playbook"])


agent = Agent(
    "troubleshoot",
    model=Planner(decide, timeout=5),
    instructions="Classify the user's Python problem, get that playbook, and answer with it.",
    tools=[classify_problem, get_playbook],
    output=Advice,
    checks=[from_the_playbook],
    limits=Limits(steps=6, seconds=300),
)


def trace(run: Run[Any]) -> list[tuple[int, str]]:
    """The step and name of each action that the runtime accepted, in order."""
    actions = [(c.step, c.tool) for c in run.calls if c.attempts]
    return [*actions, (run.steps, "finish")] if run.status == "done" else actions


class Troubleshoot(Demo):
    summary = "The tutorial: classify a Python problem and fetch its playbook."
    user = "developer"
    live = False

    def agent(self, model: Model | str | None, folder: Path, options: Options) -> Agent[Any]:
        return agent.using(model=model or agent.model)

    def requests(self, options: Options) -> list[str]:
        return ["My script fails with ConnectionError when it calls our API"]

    def present(self, run: Run[Any]) -> str:
        lines = ["Trace:", *(f"{step}. {action}" for step, action in trace(run))]
        if run.status == "done":
            advice = Advice.model_validate(run.output)
            lines += ["", f"Advice ({advice.category}):", *(f"- {s}" for s in advice.steps)]
        return "\n".join(lines)


demo = Troubleshoot()
