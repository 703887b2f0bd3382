"""What the model tests share."""

import json
from dataclasses import replace

from sureloop.models import Reply, Request, Result, Results, ToolSpec, UserMessage
from sureloop.testing.provider import Raw, StandIn

PROTOCOLS = ["chat", "responses", "anthropic"]
WEATHER = ToolSpec(
    "weather",
    "Look up the weather.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


class Listener:
    """A text sink that keeps what it is told."""

    def __init__(self):
        self.deltas = []
        self.discarded = []

    def write(self, text):
        self.deltas.append(text)

    def discard(self):
        self.discarded.append(self.text)
        self.deltas = []

    @property
    def text(self):
        return "".join(self.deltas)


def ask(*history, **fields):
    fields = {"instructions": "Be brief.", "tools": [WEATHER]} | fields
    return Request(messages=[UserMessage("Weather in Oslo?"), *history], **fields)


def answered(reply: Reply, step=0):
    """A reply as the loop keeps it: through JSON, with ids of its own, and with its results."""
    calls = tuple(replace(c, id=f"s{step:03}c{n:04}") for n, c in enumerate(reply.calls))
    reply = replace(reply, calls=calls, native=json.loads(json.dumps(reply.native)))
    if not calls:
        return [reply, UserMessage("And tomorrow?")]
    return [reply, Results(tuple(Result(call, "ok", "Sunny") for call in calls))]


def sse(*events, **options):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    body = [f"data: {line}\n\n".encode() for line in lines]
    return Raw(body, content_type="text/event-stream", **options)


async def play(protocol, *replies, stream=None, **options):
    with StandIn(*replies) as provider:
        return await provider.model(protocol, **options).reply(ask(stream=stream))
