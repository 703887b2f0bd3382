"""LLM agents that take real actions: validated, approved, crash-safe, never twice."""

from sureloop.agent import Agent
from sureloop.errors import (
    DecisionError,
    Denied,
    Handoff,
    InDoubt,
    NotFound,
    RunBusy,
    StoreError,
    SureloopError,
    ToolError,
    Unavailable,
    UnknownRun,
    UsageError,
)
from sureloop.events import Pending
from sureloop.files import File
from sureloop.limits import Limits
from sureloop.run import Call, Run
from sureloop.tools import Context, Tool, ask_person, tool

__all__ = [
    "Agent",
    "Call",
    "Context",
    "DecisionError",
    "Denied",
    "File",
    "Handoff",
    "InDoubt",
    "Limits",
    "NotFound",
    "Pending",
    "Run",
    "RunBusy",
    "StoreError",
    "SureloopError",
    "Tool",
    "ToolError",
    "Unavailable",
    "UnknownRun",
    "UsageError",
    "ask_person",
    "tool",
]
