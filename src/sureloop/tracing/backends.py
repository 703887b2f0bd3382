"""The backends that one line turns on."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.util.re import parse_env_headers

from sureloop.errors import UsageError, needs_extra
from sureloop.lowlevel import check_types
from sureloop.tracing.attributes import for_braintrust
from sureloop.tracing.spans import Span
from sureloop.tracing.tracer import Tracer


class OTLP(Tracer):
    """Sends to an OTLP/HTTP `endpoint`, by default the one that OTEL_EXPORTER_OTLP_* names."""

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        content: bool = False,
    ) -> None:
        check_types(endpoint=(endpoint, str | None), headers=(headers, Mapping | None))
        # Here and not on first use, which may be at exit, when there is no time for it.
        with needs_extra("otel"):
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        super().__init__(lambda: OTLPSpanExporter(endpoint, headers=headers), content=content)


class Braintrust(Tracer):
    """Sends each run to a Braintrust project's logs.

    Braintrust lists traces by their root, so a run is a root unless `nested`, which is for an
    application that sends its own spans there too.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        content: bool = False,
        api_key: str | None = None,
        nested: bool = False,
    ) -> None:
        check_types(
            project=(project, str | None), api_key=(api_key, str | None), nested=(nested, bool)
        )
        with needs_extra("braintrust"):
            from braintrust.otel import OtelExporter

        def exporter() -> SpanExporter:
            key = braintrust_key(api_key)
            # The SDK would add the headers meant for another backend, and so that one's key.
            names = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
            others = [h for n in names for h in parse_env_headers(os.getenv(n, ""), liberal=True)]
            headers = {name: "" for name in others if name not in ("authorization", "x-bt-parent")}
            parent = f"project_name:{_header_text(braintrust_project(project))}"
            return OtelExporter(api_key=key, parent=parent, headers=headers)

        super().__init__(exporter, content=content)
        self._nested = nested

    def _attributes(self, span: Span) -> dict[str, Any]:
        return for_braintrust(span, self._content)

    def _parent(self, span: Span) -> int:
        return 0 if span.top and not self._nested else span.parent


def _header_text(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text)


def braintrust_key(given: str | None = None) -> str:
    key = (given or os.environ.get("BRAINTRUST_API_KEY", "")).strip()
    if not (key and key.isascii() and key.isprintable()):  # An HTTP library would quote a bad one.
        raise UsageError("Braintrust needs a key. Set BRAINTRUST_API_KEY to one, on one line.")
    return key


def braintrust_project(given: str | None = None) -> str:
    return given or os.environ.get("BRAINTRUST_PROJECT") or "sureloop"


def from_name(name: str, *, content: bool = False) -> Tracer:
    """The tracer for `--trace NAME`, set up from the environment."""
    if name == "otlp":
        return OTLP(content=content)
    if name == "braintrust":
        return Braintrust(content=content, api_key=braintrust_key())
    raise UsageError(f"There is no tracing backend {name!r}. Choose braintrust or otlp.")
