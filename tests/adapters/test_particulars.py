"""What holds in only one framework."""

import agents
import pytest
from adapters.hosts import PAY, OpenAIAgents, ledger, payments
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.types import Command

from sureloop import Agent, UsageError
from sureloop.adapters import langchain, openai_agents

THREAD = {"configurable": {"thread_id": 7, "user": "ann"}}
CALL = {"type": "tool_call", "id": "1", "name": PAY[0], "args": PAY[1]}


def test_a_langchain_tool_works_outside_a_graph(tmp_path):
    agent = payments(tmp_path)
    (pay,) = langchain.as_tools(agent, user=lambda config: config["configurable"].get("user"))
    shown = convert_to_openai_tool(pay)["function"]
    assert shown["description"] == "Pay an invoice."
    assert list(shown["parameters"]["properties"]) == ["invoice", "cents"]
    with pytest.raises(UsageError, match="thread id"):
        pay.invoke(CALL)

    message = pay.invoke(CALL, THREAD)
    assert message.status == "error" and "must approve" in message.content
    (run,) = agent.runs_sync(conversation="7", user="ann")
    agent.approve_sync(run.id, run.pending[0].id, by="bob")
    assert pay.invoke(CALL, THREAD).content.startswith("Paid I-7.")
    assert "must approve" in pay.invoke(CALL, THREAD).content and len(ledger(tmp_path)) == 1


def test_a_step_that_invokes_tools_itself_pauses_and_repeats_nothing(tmp_path):
    agent, inputs = payments(tmp_path, approval=lambda ctx, args: args.cents > 100), []
    (pay,) = langchain.as_tools(agent)
    small = CALL | {"args": {"invoice": "I-8", "cents": 5}}

    @entrypoint(checkpointer=InMemorySaver())
    def step(_):
        return [pay.invoke(call).content for call in (small, CALL)]

    class Listener(BaseCallbackHandler):
        def on_tool_start(self, *_, **given):
            inputs.append(given["inputs"])

    wait = step.invoke("Go", THREAD | {"callbacks": [Listener()]})["__interrupt__"][0].value
    agent.approve_sync(wait["run_id"], wait["id"], by="bob")
    assert step.invoke(Command(resume=True), THREAD)[1] == "Paid I-7."
    assert ledger(tmp_path) == ["I-8 5", "I-7 900"] and inputs == [small["args"], PAY[1]]


def test_a_toolsets_tools_are_offered(tmp_path):
    class Toolset:
        async def list_tools(self):
            return payments(tmp_path, approval=False).tools

    host = OpenAIAgents(Agent("a", tools=[Toolset()]), tmp_path, [PAY])
    assert host.send("Pay") == ["Paid I-7."]


async def test_a_streamed_run_of_the_openai_sdk_tells_a_repeat_from_the_first_call(tmp_path):
    agent = payments(tmp_path, approval=False)
    arguments = '{"invoice": "I-7", "cents": 900}', '{"cents": 900.0, "invoice": "I-7"}'
    replies = [[function_call("pay", text, call_id=str(n))] for n, text in enumerate(arguments)]
    model = ScriptedModel([*replies, [assistant_message("Done")]])
    tools = openai_agents.as_tools(agent, conversation=lambda ctx: ctx.context)
    host = agents.Agent(name="host", model=model, tools=tools)
    result = agents.Runner.run_streamed(host, "Pay", context="t")
    async for _ in result.stream_events():
        pass
    assert len(result.interruptions) == 1 and ledger(tmp_path) == ["I-7 900"]


async def test_the_openai_sdks_input_guardrails_are_not_passed_over(tmp_path):
    (pay,) = openai_agents.as_tools(payments(tmp_path, approval=False), conversation="t")
    refuse = agents.ToolGuardrailFunctionOutput.reject_content("No.")
    pay.tool_input_guardrails = [agents.ToolInputGuardrail(lambda _: refuse)]
    model = ScriptedModel([[function_call(*PAY, call_id="1")]])
    with pytest.raises(Exception, match="Give it a permit"):
        await agents.Runner.run(agents.Agent(name="host", model=model, tools=[pay]), "Pay")
    assert ledger(tmp_path) == []
