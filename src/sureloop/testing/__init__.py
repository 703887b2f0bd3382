"""Test an agent with no key: scripted models, replay, crash tests, faults and a provider."""

from typing import TYPE_CHECKING, Any

from sureloop.models.base import call
from sureloop.testing.scripted import Scripted, ScriptError

if TYPE_CHECKING:
    from sureloop.testing.provider import StandIn

__all__ = ["ScriptError", "Scripted", "StandIn", "call"]


def __getattr__(name: str) -> Any:
    if name == "StandIn":  # It loads a web server, which most tests do not need.
        from sureloop.testing.provider import StandIn

        return StandIn
    raise AttributeError(name)
