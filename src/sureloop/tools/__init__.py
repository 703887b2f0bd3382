"""Declaring tools: their schemas, their results, and the rules that guard them."""

from sureloop.tools.built_in import ask_person, wait
from sureloop.tools.context import Context
from sureloop.tools.controls import Approval, Budget
from sureloop.tools.declare import Tool, Toolset, tool

__all__ = ["Approval", "Budget", "Context", "Tool", "Toolset", "ask_person", "tool", "wait"]
