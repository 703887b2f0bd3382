"""An agent's tools for the OpenAI Agents SDK. A wait is an interruption."""

import base64
import json
import weakref
from contextlib import suppress
from typing import Any

from sureloop import Agent, File, Tool, UsageError
from sureloop.adapters.host import Host, Name, Position, Response, request_key
from sureloop.errors import needs_extra

with needs_extra("openai-agents"):
    from agents import (
        FunctionTool,
        RunContextWrapper,
        ToolOutputFileContent,
        ToolOutputImage,
        ToolOutputText,
    )
    from agents.tool_context import ToolContext

__all__ = ["as_tools"]

SAME_REPLY = (
    "repeated: Not run, because the same call comes earlier in this reply. "
    "If it should happen twice, make it again."
)


def as_tools(agent: Agent[Any], *, conversation: Name, user: Name = None) -> list[FunctionTool]:
    """The agent's tools as function tools, each call of which goes through `agent.call`.

    `conversation` and `user` are strings, or functions of the `RunContextWrapper`. The SDK does
    not show tools their session, so give its id as the conversation.
    """
    host = Host(agent, user, conversation)
    return [_guarded(host, each) for each in host.tools()]


def _guarded(host: Host, tool: Tool[..., Any]) -> FunctionTool:
    spec = tool.spec
    # The id of the first call with given arguments in each reply, for each run of the host.
    first_calls: dict[int, dict[tuple[int, str], str]] = {}

    async def propose(ctx: RunContextWrapper[Any], args: Any, id_: str, deliver: bool) -> Response:
        usage = ctx.usage  # The one object that all the contexts of a run share.
        if id(usage) not in first_calls:
            weakref.finalize(usage, first_calls.pop, id(usage))
        key = usage.requests, json.dumps(args, sort_keys=True)
        first = first_calls.setdefault(id(usage), {}).setdefault(key, id_)
        if first != id_ and tool.effect != "read":
            return Response(SAME_REPLY)
        position = Position(_request(spec.name, args, ctx.turn_input), step=usage.requests)
        return await host.propose(spec.name, args, position, ctx, deliver=deliver)

    async def waits(ctx: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
        """Make the call here, the only place where the SDK can pause, as it may end in doubt."""
        if guarded.tool_input_guardrails:
            raise UsageError(
                f"{spec.name} would run before its input guardrails. Give it a permit instead."
            )
        return (await propose(ctx, args, call_id, deliver=False)).pause is not None

    async def invoke(ctx: ToolContext[Any], arguments: str) -> Any:
        try:
            args = json.loads(arguments or "{}")  # As the SDK read them for `waits`.
        except ValueError as error:
            return f"invalid: That is not valid JSON ({error}). Send it again, whole."
        response = await propose(ctx, args, ctx.tool_call_id, deliver=True)
        if response.files:
            return [ToolOutputText(text=response.full_text), *map(_output, response.files)]
        return response.full_text

    guarded = FunctionTool(
        spec.name,
        spec.description,
        {"properties": {}, **spec.parameters},
        invoke,
        strict_json_schema=False,  # That would make every optional parameter required.
        needs_approval=waits,
    )
    return guarded


def _output(file: File) -> ToolOutputText | ToolOutputImage | ToolOutputFileContent:
    if file.is_text:
        return ToolOutputText(text=file.text)
    url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
    if file.is_image:
        return ToolOutputImage(image_url=url)
    return ToolOutputFileContent(file_data=url, filename=file.name)


def _request(tool: str, args: Any, items: list[Any]) -> str:
    """The key of a request, from its input. That leaves out what the present run has added."""
    question = last_answer = None
    identical: set[str] = set()
    seen = 0
    for item in items:
        if item.get("role") == "user":
            question = item.get("content")
        elif item.get("role") == "assistant":
            last_answer = item.get("content")
        elif item.get("type") == "function_call" and item["name"] == tool:
            with suppress(ValueError):
                if json.loads(item["arguments"] or "{}") == args:
                    identical.add(item["call_id"])
        elif item.get("type") == "function_call_output" and item["call_id"] in identical:
            identical.remove(item["call_id"])
            seen += 1
    return request_key(question, last_answer, seen)
