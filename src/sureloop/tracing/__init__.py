"""Traces and experiments, made from a run's events. Nothing is exported unless asked for."""

from sureloop.errors import UsageError, needs_extra

try:
    with needs_extra("otel"):
        from sureloop.tracing.backends import OTLP, Braintrust, from_name
        from sureloop.tracing.experiments import Row, send_experiment
        from sureloop.tracing.tracer import Tracer
except UsageError as error:  # Which backend is wanted is not known yet.
    raise UsageError(f"{error} For Braintrust, install [braintrust] instead.") from None

__all__ = ["OTLP", "Braintrust", "Row", "Tracer", "from_name", "send_experiment"]
