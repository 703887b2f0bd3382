"""Models: hosted and local ones by protocol, and plain functions in their place."""

from sureloop.errors import ModelError, UsageError
from sureloop.models.base import (
    Message,
    Model,
    Reply,
    Request,
    Result,
    Results,
    ToolCall,
    ToolSpec,
    Usage,
    UserMessage,
    call,
)
from sureloop.models.planner import Planner

__all__ = [
    "Message",
    "Model",
    "ModelError",
    "Planner",
    "Reply",
    "Request",
    "Result",
    "Results",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "UserMessage",
    "call",
    "from_string",
]


def from_string(spec: str) -> Model:
    """Make the model that `provider:name` names."""
    raise UsageError(f"Unknown provider in {spec!r}.")
