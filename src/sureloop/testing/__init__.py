"""Test an agent with no key: scripted models, replay, crash tests, faults and a provider."""

from typing import TYPE_CHECKING, Any

from sureloop.lowlevel import sync_twin
from sureloop.models import call
from sureloop.testing.crashes import CrashTestFailed, Trial, crash_point, crash_test
from sureloop.testing.differences import Difference
from sureloop.testing.exports import export
from sureloop.testing.faults import Clock, faulty
from sureloop.testing.people import Steer
from sureloop.testing.replays import Replay, replay
from sureloop.testing.scripted import Scripted, ScriptError

if TYPE_CHECKING:
    from sureloop.testing.provider import StandIn, Turn

__all__ = [
    "Clock",
    "CrashTestFailed",
    "Difference",
    "Replay",
    "ScriptError",
    "Scripted",
    "StandIn",
    "Steer",
    "Trial",
    "Turn",
    "call",
    "crash_point",
    "crash_test",
    "crash_test_sync",
    "export",
    "export_sync",
    "faulty",
    "replay",
    "replay_sync",
]

crash_test_sync = sync_twin(crash_test)
export_sync = sync_twin(export)
replay_sync = sync_twin(replay)


def __getattr__(name: str) -> Any:
    if name in ("StandIn", "Turn"):  # They load a web server, which most tests do not need.
        from sureloop.testing import provider

        return getattr(provider, name)
    raise AttributeError(name)
