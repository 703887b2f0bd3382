"""The three frameworks behind one interface, each keeping its own state in a folder.

A script is the list of replies to a user's message, each a list of (tool, args). After the last,
the model answers with the results that it was given. `send` and `resume` return those results, or
PAUSED. `resume` always says "approved".
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import uuid
from pathlib import Path

from sureloop import Agent, tool

PAUSED = "paused"


class Host:
    def __init__(self, agent, folder, *script, sync=False, ids="repeat", **options):
        self.agent, self.folder, self.script = agent, Path(folder), script
        self.sync, self.ids, self.options = sync, ids, options
        self.before_answer, self.paused = lambda: None, {}

    def reply(self, results):
        """The calls that come next, as (id, tool, args), or else the answer."""
        made = 0
        for calls in self.script:
            if made == len(results):
                return [(self.new_id(n, made), *call) for n, call in enumerate(calls)]
            made += len(calls)
        self.before_answer()
        return json.dumps(results)

    def new_id(self, n, made):
        return f"call_{n}" if self.ids == "repeat" else uuid.uuid4().hex


class LangGraph(Host):
    def send(self, text, thread="t"):
        return self.invoke({"messages": [{"role": "user", "content": text}]}, thread)

    def resume(self, thread="t"):
        from langgraph.types import Command

        return self.invoke(Command(resume=dict.fromkeys(self.paused, "approved")), thread)

    def invoke(self, given, thread):
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        config, path = {"configurable": {"thread_id": thread}}, str(self.folder / "graph.db")

        async def invoke():
            async with AsyncSqliteSaver.from_conn_string(path) as saver:
                return await self.graph(saver).ainvoke(given, config)

        if self.sync:
            with SqliteSaver.from_conn_string(path) as saver:
                state = self.graph(saver).invoke(given, config)
        else:
            state = asyncio.run(invoke())
        self.paused = {each.id: each.value for each in state.get("__interrupt__", ())}
        return PAUSED if self.paused else json.loads(state["messages"][-1].content)

    def model(self):
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult

        host = self

        class Model(BaseChatModel):
            _llm_type = "scripted"

            def bind_tools(self, tools, **_):
                return self

            def _generate(self, messages, *_, **__):
                start = max(n for n, message in enumerate(messages) if message.type == "human")
                reply = host.reply([m.content for m in messages[start:] if m.type == "tool"])
                if isinstance(reply, str):
                    message = AIMessage(reply)
                else:
                    calls = [{"id": id_, "name": name, "args": args} for id_, name, args in reply]
                    message = AIMessage("", tool_calls=calls)
                return ChatResult(generations=[ChatGeneration(message=message)])

        return Model()

    def graph(self, saver):
        from langchain.agents import create_agent

        from sureloop.adapters.langchain import as_tools

        return create_agent(self.model(), as_tools(self.agent, **self.options), checkpointer=saver)


class ToolNode(LangGraph):
    """A graph of one's own, in which one node makes all of a reply's calls, again on resuming."""

    def graph(self, saver):
        from langgraph import prebuilt
        from langgraph.graph import START, MessagesState, StateGraph

        from sureloop.adapters.langchain import as_tools

        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": self.model().invoke(state["messages"])})
        graph.add_node("tools", prebuilt.ToolNode(as_tools(self.agent, **self.options)))
        graph.add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", prebuilt.tools_condition)
        return graph.compile(checkpointer=saver)


class PydanticAI(Host):
    def send(self, text, thread="t"):
        return self.run(thread, user_prompt=text)

    def resume(self, thread="t"):
        from pydantic_ai import DeferredToolResults

        results = DeferredToolResults(approvals=dict.fromkeys(self.paused, True))
        return self.run(thread, deferred_tool_results=results)

    def run(self, thread, **given):
        import pydantic_ai as pai
        from pydantic_ai.models.function import FunctionModel

        from sureloop.adapters.pydantic_ai import as_tools

        def model(messages, _):
            parts = [part for message in messages for part in message.parts]
            start = max(n for n, part in enumerate(parts) if part.part_kind == "user-prompt")
            results = [p.content for p in parts[start:] if p.part_kind == "tool-return"]
            reply = self.reply(json.loads(json.dumps(results, default=lambda f: f.media_type)))
            if isinstance(reply, str):
                return pai.ModelResponse([pai.TextPart(reply)])
            return pai.ModelResponse([pai.ToolCallPart(n, args, id_) for id_, n, args in reply])

        tools, saved = as_tools(self.agent, **self.options), self.folder / f"{thread}.json"
        host = pai.Agent(
            FunctionModel(model), tools=tools, output_type=[str, pai.DeferredToolRequests]
        )
        history = saved.read_bytes() if saved.exists() else "[]"
        given["message_history"] = pai.ModelMessagesTypeAdapter.validate_json(history)
        given["conversation_id"] = thread
        result = host.run_sync(**given) if self.sync else asyncio.run(host.run(**given))
        saved.write_bytes(result.all_messages_json())
        self.paused = getattr(result.output, "metadata", {})
        return PAUSED if self.paused else json.loads(result.output)


class OpenAIAgents(Host):
    def new_id(self, n, made):
        return super().new_id(n + made, made)  # The SDK refuses an id twice within one run.

    def send(self, text, thread="t"):
        return self.run(self.host(thread), text, thread)

    def resume(self, thread="t"):
        from agents import RunState

        host = self.host(thread)
        state = asyncio.run(RunState.from_string(host, (self.folder / "state.json").read_text()))
        for interruption in state.get_interruptions():
            state.approve(interruption)
        return self.run(host, state, thread)

    def host(self, thread):
        import agents
        from openai.types import responses

        from sureloop.adapters.openai_agents import as_tools

        host = self

        class Model(agents.Model):
            stream_response = None

            async def get_response(self, system_instructions, input, *_, **__):
                start = max(n for n, item in enumerate(input) if item.get("role") == "user")
                reply = host.reply([item["output"] for item in input[start:] if "output" in item])
                if isinstance(reply, str):
                    text = {"type": "output_text", "text": reply, "annotations": []}
                    about = {"id": "m", "role": "assistant", "status": "completed"}
                    items = [
                        responses.ResponseOutputMessage(type="message", content=[text], **about)
                    ]
                else:
                    items = [
                        responses.ResponseFunctionToolCall(
                            type="function_call", call_id=id_, name=name, arguments=json.dumps(args)
                        )
                        for id_, name, args in reply
                    ]
                return agents.ModelResponse(items, agents.Usage(requests=1), None)

        agents.set_tracing_disabled(True)
        tools = as_tools(self.agent, **{"conversation": thread, **self.options})
        return agents.Agent(name="host", model=Model(), tools=tools)

    def run(self, host, given, thread):
        from agents import Runner, SQLiteSession

        with contextlib.closing(SQLiteSession(thread, self.folder / "sessions.db")) as session:
            if self.sync:
                result = Runner.run_sync(host, given, session=session)
            else:
                result = asyncio.run(Runner.run(host, given, session=session))
        if result.interruptions:
            (self.folder / "state.json").write_text(result.to_state().to_string())
            return PAUSED
        return json.loads(result.final_output)


HOSTS = {kind.__name__: kind for kind in (LangGraph, ToolNode, PydanticAI, OpenAIAgents)}
PAY = "pay", {"invoice": "I-7", "cents": 900}


def payments(folder, after_write=lambda: None, store=None, **options):
    @tool(effect="write", **options)
    def pay(invoice: str, cents: int) -> str:
        """Pay an invoice."""
        with Path(folder, "ledger").open("a") as file:
            file.write(f"{invoice} {cents}\n")
        after_write()
        return f"Paid {invoice}."

    return Agent("payments", tools=[pay], store=store or f"{folder}/runs.db")


def ledger(folder):
    path = Path(folder, "ledger")
    return path.read_text().splitlines() if path.exists() else []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    name, folder, moment = sys.argv[1:]
    agent = payments(folder, die if moment == "in the write" else lambda: None, approval=False)
    dying = HOSTS[name](agent, folder, [PAY], ids="change")
    dying.before_answer = die
    dying.send("Pay I-7")
