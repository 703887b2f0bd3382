import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        backend = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        backend.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        status = 200
        if self.path.endswith(backend.faulty):
            backend.reached.set()
            backend.awake.wait()
            status = backend.status
        if status is None:
            return  # Hang up.
        org = {"id": "o", "name": "org", "api_url": backend.url, "proxy_url": backend.url}
        name = (
            json.loads(body).get("name") if self.path in ("/v1/project", "/v1/experiment") else ""
        )
        reply = {
            "/api/apikey/login": {"org_info": [org]},
            "/v1/project": {"id": "p", "name": name, "org_id": "o"},
            "/v1/experiment": {"id": "e", "name": name, "project_id": "p", "public": False},
        }.get(self.path, {})
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *args):
        pass


class Backend(ThreadingHTTPServer):
    """An OTLP collector and Braintrust in one. `awake` and `status` rule the `faulty` paths."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.status, self.faulty = [], 200, ""
        self.awake, self.reached = threading.Event(), threading.Event()
        self.awake.set()

    def handle_error(self, *args):
        pass  # A client that gave up.

    def bodies(self, path=""):
        return [request.body for request in self.requests if request.path.endswith(path)]

    def rows(self):
        return [row for body in self.bodies("/logs3") for row in json.loads(body)["rows"]]

    def spans(self):
        batches = map(ExportTraceServiceRequest.FromString, self.bodies("/v1/traces"))
        scopes = [s for batch in batches for r in batch.resource_spans for s in r.scope_spans]
        return [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                kind=span.kind,
                failed=span.status.code == 2,
                about={
                    pair.key: getattr(pair.value, pair.value.WhichOneof("value"))
                    for pair in span.attributes
                },
            )
            for scope in scopes
            for span in scope.spans
        ]

    def named(self, name):
        return [span for span in self.spans() if span.name == name]

    def tree(self):
        """The one trace as an outline. No span may be sent twice, or lack its parent."""
        spans = sorted(self.spans(), key=lambda span: span.start)
        assert len({span.trace for span in spans}) == 1
        assert len({span.id for span in spans}) == len(spans)

        def under(parent, indent):
            for span in spans:
                if span.parent == parent:
                    error = f" !{span.about['error.type']}" if span.failed else ""
                    yield f"{indent}{span.name}{error}"
                    yield from under(span.id, indent + "  ")

        lines = list(under("", ""))
        assert len(lines) == len(spans)
        return lines


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    """Every address that an SDK knows of points here."""
    for name in list(os.environ):
        if name.startswith(("OTEL_", "BRAINTRUST_")):
            monkeypatch.delenv(name)
    with Backend() as backend:
        for name in ("API", "APP", "PROXY", "APP_PUBLIC"):
            monkeypatch.setenv(f"BRAINTRUST_{name}_URL", backend.url)
        monkeypatch.setenv("BRAINTRUST_API_KEY", "bt-key")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
        threading.Thread(target=backend.serve_forever, args=[0.01], daemon=True).start()
        yield backend
        backend.awake.set()
        backend.shutdown()
