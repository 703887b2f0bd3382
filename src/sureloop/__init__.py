"""LLM agents that take real actions: validated, approved, crash-safe, never twice."""

import os as _os
import sys as _sys

if _sys.platform == "win32" or not hasattr(_os, "register_at_fork"):
    raise ImportError("Sureloop needs Linux or macOS. On Windows, run it in WSL: wsl --install")

from sureloop.agent import Agent
from sureloop.calls import Call
from sureloop.errors import (
    DecisionError,
    Deferred,
    Denied,
    HandedOver,
    Handoff,
    InDoubt,
    InvalidResult,
    MissingCode,
    NotFound,
    RunBusy,
    StoreError,
    SureloopError,
    ToolError,
    Unavailable,
    UnknownRef,
    UnknownRun,
    UsageError,
)
from sureloop.events import Pending
from sureloop.files import File
from sureloop.journal.run import Run
from sureloop.limits import Limits
from sureloop.tools import Approval, Budget, Context, Tool, ask_person, tool, wait

__all__ = [
    "Agent",
    "Approval",
    "Budget",
    "Call",
    "Context",
    "DecisionError",
    "Deferred",
    "Denied",
    "File",
    "HandedOver",
    "Handoff",
    "InDoubt",
    "InvalidResult",
    "Limits",
    "MissingCode",
    "NotFound",
    "Pending",
    "Run",
    "RunBusy",
    "StoreError",
    "SureloopError",
    "Tool",
    "ToolError",
    "Unavailable",
    "UnknownRef",
    "UnknownRun",
    "UsageError",
    "ask_person",
    "tool",
    "wait",
]
