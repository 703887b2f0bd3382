import pytest

from sureloop import Agent, Limits, tool
from sureloop.models import call
from sureloop.testing import Scripted


@pytest.fixture
def objection():
    """What a check tells a model that gives `answer` after tools returned `results`, or None.

    `answer` may be a function of the labels of those results.
    """

    async def judge(check, answer, *results, request="Help me", output=str):
        @tool(effect="read")
        async def look(index: int):
            if isinstance(results[index], Exception):
                raise results[index]
            return results[index]

        def reply(asked):
            labels = [f"[{c.id} {c.outcome}]" for c in asked.calls]
            return answer(*labels) if callable(answer) else answer

        calls = [call("look", index=index) for index in range(len(results))]
        agent = Agent(
            "checked",
            model=Scripted(*([calls] if calls else []), reply),
            tools=[look],
            output=output,
            checks=[check],
            limits=Limits(invalid_replies=1),
            store=":memory:",
        )
        run = await agent.run(request)
        if run.status == "done":
            return None
        assert run.reason == "invalid_replies", run.report()
        return next(event.text for event in run.events if event.type == "Corrected")

    return judge
