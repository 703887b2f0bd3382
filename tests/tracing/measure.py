"""CPU time that tracing adds to a step, the sending thread included. Run it with Python."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from sureloop import Agent, Limits, tool
from sureloop.models import call
from sureloop.testing import Scripted
from sureloop.tracing import OTLP, Braintrust

STEPS, ROUNDS = 2000, 5


class Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


@tool(effect="read")
async def look(n: int) -> str:
    return "x" * 200


async def per_step(tracer, length):
    with tempfile.TemporaryDirectory() as folder:
        agent = Agent("a", model=Scripted(), tools=[look], store=f"{folder}/db", on_event=tracer)
        total, own = time.process_time(), time.thread_time()
        for _ in range(STEPS // length):
            model = Scripted(*(call("look", n=n) for n in range(length - 1)), "Done")
            (await agent.using(model=model).run("Go", limits=Limits(steps=length))).result()
        assert not tracer or tracer.flush(60)
        return (time.process_time() - total) / STEPS, (time.thread_time() - own) / STEPS


async def main():
    tracers = {
        "none": None,
        "OTLP": OTLP(),
        "OTLP, content": OTLP(content=True),
        "Braintrust, content": Braintrust(content=True, api_key="none"),
    }
    for length in (10, 1000):
        rounds = [[await per_step(t, length) for t in tracers.values()] for _ in range(ROUNDS)]
        for name, results in zip(tracers, zip(*rounds, strict=True), strict=True):
            total, own = (statistics.median(column) * 1e3 for column in zip(*results, strict=True))
            print(
                f"{length:4} steps a run, {name:20} {total:.2f} ms, {own:.2f} on the run's thread"
            )


if __name__ == "__main__":
    sink = HTTPServer(("127.0.0.1", 0), Sink)
    multiprocessing.get_context("fork").Process(target=sink.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{sink.server_port}"
    os.environ.update(BRAINTRUST_API_URL=url, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=url)
    asyncio.run(main())
