"""Reading another framework's tool object, by its public attributes and without importing it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from sureloop.errors import ToolError, UsageError
from sureloop.tools.schema import invalid


@dataclass(frozen=True, slots=True)
class Foreign:
    """A tool of LangChain, Pydantic AI or the OpenAI Agents SDK."""

    name: str
    description: str
    function: Callable[..., Any]  # It takes the arguments by name.
    parameters: dict[str, Any] | None = None  # None if the function's own signature gives them.
    needs_approval: bool = False


def read(tool: Any) -> Foreign | None:
    """None for anything else, such as a plain function."""
    if hasattr(tool, "tool_call_schema"):
        return _from_langchain(tool)
    if hasattr(tool, "function_schema"):
        return _from_pydantic_ai(tool)
    if hasattr(tool, "on_invoke_tool"):
        return _from_openai_agents(tool)
    return None


def _from_langchain(tool: Any) -> Foreign:
    schema, model = tool.tool_call_schema, tool.args_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema()
        _refuse_context(tool, tool.get_input_schema().model_fields.keys() - tool.args.keys())
    # An error that LangChain turned into text would be recorded as a success.
    tool = tool.model_copy(update={"handle_tool_error": False, "handle_validation_error": False})

    def checked(args: dict[str, Any]) -> dict[str, Any]:
        if isinstance(model, type) and issubclass(model, BaseModel):
            _validated(model.model_validate, args)
        return args

    def call(**args: Any) -> Any:
        return tool.invoke(checked(args))

    async def call_async(**args: Any) -> Any:
        return await tool.ainvoke(checked(args))

    function = call if getattr(tool, "func", None) else call_async
    parameters = {key: schema[key] for key in schema if key not in ("title", "description")}
    return Foreign(tool.name, tool.description, function, parameters)


def _from_pydantic_ai(tool: Any) -> Foreign:
    schema = tool.function_schema
    _refuse_context(tool, tool.takes_ctx)
    _refuse_checks(tool, prepare=tool.prepare, args_validator=tool.args_validator)

    def call(**args: Any) -> Any:
        return tool.function(**_validated(schema.validator.validate_python, args))

    async def call_async(**args: Any) -> Any:
        return await schema.call(_validated(schema.validator.validate_python, args), None)

    by_position = schema.positional_fields or schema.var_positional_field
    function = call_async if schema.is_async or by_position else call
    description = tool.description or ""
    return Foreign(tool.name, description, function, schema.json_schema, tool.requires_approval)


def _from_openai_agents(tool: Any) -> Foreign:
    # `on_invoke_tool` turns errors into text, which would be recorded as a success.
    if (function := getattr(tool, "__wrapped__", None)) is None:
        raise UsageError(f"Tool {tool.name} was not made by @function_tool. Wrap its function.")
    hints = [str(each.annotation) for each in inspect.signature(function).parameters.values()]
    _refuse_context(tool, any("RunContextWrapper" in h or "ToolContext" in h for h in hints))
    _refuse_checks(
        tool,
        is_enabled=tool.is_enabled is not True,
        tool_input_guardrails=tool.tool_input_guardrails,
        tool_output_guardrails=tool.tool_output_guardrails,
    )
    return Foreign(tool.name, tool.description, function, None, bool(tool.needs_approval))


def _validated(validate: Callable[[Any], Any], args: dict[str, Any]) -> Any:
    """Apply the validators that a JSON Schema cannot hold. If they refuse, nothing has run."""
    try:
        return validate(args)
    except ValidationError as error:
        problems = ((each["loc"], each["msg"]) for each in error.errors())
        raise ToolError(str(invalid(problems))) from None


def _refuse_context(tool: Any, takes_context: object) -> None:
    if takes_context:
        raise UsageError(
            f"Tool {tool.name} takes its framework's context, which does not exist here. "
            "Declare its function with @tool, and take a sureloop.Context instead."
        )


def _refuse_checks(tool: Any, **checks: object) -> None:
    for name, check in checks.items():
        if check:
            raise UsageError(
                f"Tool {tool.name} has {name}, which would not be applied here. "
                "Remove it, and put that check in permit= or in the function."
            )
