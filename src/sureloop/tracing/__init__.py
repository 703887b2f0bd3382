"""Traces and experiments, made from a run's events. Nothing is exported unless asked for."""

from sureloop.errors import needs_extra

with needs_extra("otel"):
    from sureloop.tracing.backends import OTLP, Braintrust, from_name
    from sureloop.tracing.experiments import Row, send_experiment
    from sureloop.tracing.tracer import Tracer

__all__ = ["OTLP", "Braintrust", "Row", "Tracer", "from_name", "send_experiment"]
