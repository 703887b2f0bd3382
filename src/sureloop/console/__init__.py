"""The web console and the HTTP API: one ASGI app, served alone or mounted in another."""

from sureloop.errors import needs_extra

with needs_extra("console"):
    from sureloop.console.access import Person
    from sureloop.console.app import Console

__all__ = ["Console", "Person"]
