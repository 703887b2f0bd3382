"""Tools: declaring them, gating each call, and executing it."""

from sureloop.tools.declare import Context, Tool, Toolset, ask_person, tool

__all__ = ["Context", "Tool", "Toolset", "ask_person", "tool"]
