"""An agent's tools for Pydantic AI. A wait is a deferred call that requires approval."""

from typing import Any

from sureloop import Agent
from sureloop.adapters.host import Host, Name, Position, request_key
from sureloop.errors import needs_extra
from sureloop.models import ToolSpec
from sureloop.text import digest

with needs_extra("pydantic-ai"):
    from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, Tool, ToolFailed
    from pydantic_ai.messages import ModelResponse, ToolReturnPart, UserPromptPart

__all__ = ["as_tools"]


def as_tools(agent: Agent[Any], *, user: Name = None, conversation: Name = None) -> list[Tool[Any]]:
    """The agent's tools as Pydantic AI tools, each call of which goes through `agent.call`.

    `user` and `conversation` are strings, or functions of the `RunContext`. By default they are
    the host run's `user_id` and `conversation_id`.
    """
    host = Host(agent, user, conversation)
    return [_guarded(host, each.spec) for each in host.tools()]


def _guarded(host: Host, spec: ToolSpec) -> Tool[Any]:
    async def call(ctx: RunContext[Any], /, **args: Any) -> Any:
        position = _position(spec.name, args, ctx)
        response = await host.propose(
            spec.name, args, position, ctx, user=ctx.user_id, thread=ctx.conversation_id
        )
        if response.pause:  # Whatever `ctx.tool_call_approved` says.
            raise ApprovalRequired(metadata=response.pause)
        if not response.ok:
            raise ToolFailed(response.full_text)
        files = [
            file.text if file.is_text else BinaryContent(file.data, media_type=file.media_type)
            for file in response.files
        ]
        return [response.full_text, *files] if files else response.full_text

    return Tool.from_schema(call, spec.name, spec.description, spec.parameters, takes_ctx=True)


def _position(tool: str, args: dict[str, Any], ctx: RunContext[Any]) -> Position:
    question: object = None
    last_answer: object = None
    reply: ModelResponse | None = None
    identical: list[str] = []  # The ids of the latest reply's calls that equal this one.
    seen = answered = 0
    for message in ctx.messages:
        if not isinstance(message, ModelResponse):
            for part in message.parts:
                if isinstance(part, UserPromptPart):
                    question = part.content
                answered += isinstance(part, ToolReturnPart) and part.tool_call_id in identical
        elif message.tool_calls:
            reply, seen = message, answered
            named = [call for call in message.tool_calls if call.tool_name == tool]
            identical = [call.tool_call_id for call in named if call.args_as_dict() == args]
        else:
            last_answer = message.timestamp.timestamp(), message.text
    if not (reply and ctx.tool_call_id in identical):
        return Position()
    request, repeat = request_key(question, last_answer, seen), identical.index(ctx.tool_call_id)
    return Position(request, digest(reply.run_id, reply.timestamp.timestamp(), seen), repeat=repeat)
