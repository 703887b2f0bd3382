"""A span's attributes for each backend. Content is added to a span only here."""

from typing import Any

from sureloop.text import as_text, dumps, shorten
from sureloop.tracing.spans import Kind, Span

MAX_CONTENT_CHARS = 100_000  # Of one value.

BRAINTRUST_TYPES = {"run": "task", "step": "task", "chat": "llm", "tool": "tool", "wait": "task"}

_CONTENT_NAMES: dict[Kind, tuple[str, str]] = {
    "chat": ("gen_ai.input.messages", "gen_ai.output.messages"),
    "run": ("gen_ai.input.messages", "gen_ai.output.messages"),
    "tool": ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result"),
    "step": ("sureloop.input", "sureloop.output"),
    "wait": ("sureloop.input", "sureloop.output"),
}
# Providers whose name in OpenTelemetry's conventions differs from the one in a model string.
_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
}
_METRICS = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "prompt_cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "prompt_cache_creation_tokens": "gen_ai.usage.cache_write.input_tokens",
    "estimated_cost": "sureloop.cost_usd",
}


def present(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def bounded(value: Any, limit: int = MAX_CONTENT_CHARS) -> Any:
    """The value cut down to about `limit`, keeping its shape so that messages stay messages."""
    if isinstance(value, str):
        return shorten(value, limit)
    if len(data := dumps(value)) <= limit:
        return value
    if isinstance(value, dict | list) and len(value) * 100 < limit:
        items = value.values() if isinstance(value, dict) else value
        share = limit // max(sum(len(dumps(item)) > 100 for item in items), 1)
        cut = [bounded(item, share) for item in items]
        return dict(zip(value, cut, strict=True)) if isinstance(value, dict) else cut
    return shorten(data.decode(), limit)


def metadata(span: Span, content: bool) -> dict[str, Any]:
    found = present(span.attributes)
    if provider := _PROVIDER_NAMES.get(found.get("gen_ai.provider.name", "")):
        found["gen_ai.provider.name"] = provider
    if span.error:
        found["error.type"] = span.error
    if content and span.private:
        found |= {name: as_text(bounded(value)) for name, value in present(span.private).items()}
    return found


def metrics(span: Span) -> dict[str, Any]:
    found = present({name: span.attributes.get(source) for name, source in _METRICS.items()})
    if found:
        found["tokens"] = found["prompt_tokens"] + found["completion_tokens"]
    return found


def for_otlp(span: Span, content: bool) -> dict[str, Any]:
    found = metadata(span, content)
    if content:
        values = [span.input, span.output]
        if span.kind == "run":
            values = [_message("user", span.input), _message("assistant", span.output)]
        named = present(dict(zip(_CONTENT_NAMES[span.kind], values, strict=True)))
        found |= {name: as_text(bounded(value)) for name, value in named.items()}
    return found


def for_braintrust(span: Span, content: bool) -> dict[str, Any]:
    own: dict[str, Any] = {"span_attributes": {"type": BRAINTRUST_TYPES[span.kind]}}
    if span.kind == "chat":  # Braintrust reads the conventions' messages by itself.
        found, own["metrics"] = for_otlp(span, content), metrics(span) or None
    else:
        found = metadata(span, content)
        if content:
            own |= {"input_json": bounded(span.input), "output_json": bounded(span.output)}
    return found | {f"braintrust.{name}": dumps(v).decode() for name, v in present(own).items()}


def _message(role: str, value: Any) -> Any:
    if value is None:
        return None
    finish = {"finish_reason": "stop"} if role == "assistant" else {}
    return [{"role": role, "parts": [{"type": "text", "content": as_text(value)}], **finish}]
