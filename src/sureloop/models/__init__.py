"""Models: hosted and local ones by protocol, and plain functions in their place."""

from sureloop.errors import ModelError
from sureloop.messages import (
    Message,
    Reply,
    Result,
    Results,
    ToolCall,
    ToolSpec,
    Usage,
    UserMessage,
    call,
)
from sureloop.models.anthropic import Anthropic
from sureloop.models.base import Model, Request, is_priced, name_of
from sureloop.models.chat import ChatCompletions
from sureloop.models.fallback import Fallback
from sureloop.models.ollama import Ollama
from sureloop.models.planner import Planner
from sureloop.models.prices import Price
from sureloop.models.providers import from_environment
from sureloop.models.responses import Responses
from sureloop.models.strings import from_string
from sureloop.models.timeout import Timeout

__all__ = [
    "Anthropic",
    "ChatCompletions",
    "Fallback",
    "Message",
    "Model",
    "ModelError",
    "Ollama",
    "Planner",
    "Price",
    "Reply",
    "Request",
    "Responses",
    "Result",
    "Results",
    "Timeout",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "UserMessage",
    "call",
    "from_environment",
    "from_string",
    "is_priced",
    "name_of",
]
