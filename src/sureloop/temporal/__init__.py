"""Runs on many machines. Temporal finds each a worker; the journal says what happened."""

from sureloop.errors import needs_extra

with needs_extra("temporal"):
    from sureloop.temporal.fleet import Fleet

__all__ = ["Fleet"]
