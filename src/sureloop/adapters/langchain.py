"""An agent's tools for LangChain and LangGraph. A wait is an `interrupt`."""

import base64
from dataclasses import dataclass
from typing import Any

from sureloop import Agent, File
from sureloop.adapters.host import Host, Name, Position, Response, request_key
from sureloop.errors import needs_extra
from sureloop.lowlevel import run_sync
from sureloop.text import digest

with needs_extra("langchain"):
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_core.runnables import ensure_config
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.prebuilt import ToolRuntime
    from langgraph.runtime import ExecutionInfo, get_runtime
    from langgraph.types import interrupt

__all__ = ["as_tools"]

_RUNTIME = "sureloop_runtime"


def as_tools(agent: Agent[Any], *, user: Name = None, conversation: Name = None) -> list[BaseTool]:
    """The agent's tools as LangChain tools, each call of which goes through `agent.call`.

    `user` and `conversation` are strings, or functions of the `RunnableConfig`. The conversation
    is by default the config's `thread_id`.
    """
    host = Host(agent, user, conversation)
    return [
        _GuardedTool(
            name=each.name,
            description=each.description,
            args_schema={"properties": {}, **each.spec.parameters},
            handle_tool_error=True,
            host=host,
        )
        for each in host.tools()
    ]


@dataclass(frozen=True)
class _Call:
    args: dict[str, Any]
    id: str | None
    runtime: ToolRuntime[Any, Any] | None


class _GuardedTool(BaseTool):
    host: Any

    def func(self, sureloop_runtime: ToolRuntime[Any, Any]) -> None:
        """Never called. A `ToolNode` reads this signature to learn what to add to the arguments."""

    def _filter_injected_args(self, tool_input: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in tool_input.items() if name != _RUNTIME}

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        """Keep the arguments together, since LangChain reserves names such as `config`."""
        if not isinstance(tool_input, dict):
            raise ToolException("invalid: The arguments must be a JSON object.")
        runtime = tool_input.get(_RUNTIME)
        runtime = runtime if isinstance(runtime, ToolRuntime) else None
        return (_Call(self._filter_injected_args(tool_input), tool_call_id, runtime),), {}

    def _run(self, call: _Call) -> Any:
        return _content(run_sync(self._propose(call)))

    async def _arun(self, call: _Call) -> Any:
        return _content(await self._propose(call))

    async def _propose(self, call: _Call) -> Response:
        config = ensure_config()
        thread = config["configurable"].get("thread_id")
        thread = None if thread is None else str(thread)
        position = _position(self.name, call)
        response: Response = await self.host.propose(
            self.name, call.args, position, config, thread=thread
        )
        return response


def _content(response: Response) -> Any:
    # `interrupt` returns each value that the graph has been resumed with, and then pauses it.
    # Those values are passed over, because only the journal says what was decided.
    while response.pause and _task():
        interrupt(response.pause)
    if not response.ok:
        raise ToolException(response.full_text)
    if response.files:
        return [{"type": "text", "text": response.full_text}, *map(_block, response.files)]
    return response.full_text


def _block(file: File) -> dict[str, Any]:
    if file.is_text:
        return {"type": "text", "text": file.text}
    kind, data = "image" if file.is_image else "file", base64.b64encode(file.data).decode()
    return {"type": kind, "base64": data, "mime_type": file.media_type}


def _task() -> ExecutionInfo | None:
    """The step of a graph that is running, if any is."""
    runtime = get_runtime()
    return runtime.execution_info if runtime else None


def _position(tool: str, call: _Call) -> Position:
    state = call.runtime.state if call.runtime else None
    fields = state if isinstance(state, dict) else getattr(state, "__dict__", {"messages": state})
    messages = fields.get("messages")
    question: object = None
    last_answer: object = None
    identical: list[str | None] = []  # The ids of the latest reply's calls that equal this one.
    seen = 0
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, HumanMessage):
            question = message.content
        elif isinstance(message, ToolMessage):
            seen += message.tool_call_id in identical
        elif isinstance(message, AIMessage) and message.tool_calls:
            calls = message.tool_calls
            identical = [c["id"] for c in calls if (c["name"], c["args"]) == (tool, call.args)]
        elif isinstance(message, AIMessage):
            last_answer = message.id, message.content
    task = _task()
    if call.id in identical:
        # A message's id may come from a provider, and repeat. The id of a graph's step does not.
        reply = task.task_id if task else ""
        request = request_key(question, last_answer, seen)
        return Position(request, reply, repeat=identical.index(call.id))
    return Position(digest(task.task_id, call.id) if task and call.id else "")
