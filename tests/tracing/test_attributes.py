"""Attributes follow OpenTelemetry's conventions."""

import pytest

from sureloop import Agent
from sureloop.testing import Scripted
from sureloop.tracing import OTLP


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        ("gemini", "gcp.gemini"),
        ("azure", "azure.ai.openai"),
        ("mistral", "mistral_ai"),
        ("bedrock", "aws.bedrock"),
        ("vertex", "gcp.vertex_ai"),
        ("groq", "groq"),
    ],
)
async def test_providers_have_their_conventional_names(backend, provider, name):
    model, tracer = Scripted("Done"), OTLP()
    model.name = f"{provider}:m"
    await Agent("a", model=model, on_event=tracer).run("Go")
    assert tracer.flush(60)
    assert backend.named("chat m")[0].about["gen_ai.provider.name"] == name
