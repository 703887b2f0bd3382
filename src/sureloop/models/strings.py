"""Model strings: `provider:name`."""

from typing import Any

from sureloop.errors import UsageError
from sureloop.models.anthropic import Anthropic
from sureloop.models.chat import ChatCompletions
from sureloop.models.hosted import Hosted
from sureloop.models.ollama import Ollama
from sureloop.models.providers import PROVIDERS
from sureloop.models.responses import Responses

PROTOCOLS: dict[str, type[Hosted]] = {
    "chat": ChatCompletions,
    "responses": Responses,
    "anthropic": Anthropic,
    "ollama": Ollama,
}


def from_string(spec: str, **options: Any) -> Hosted:
    """Make the model that `provider:name` names. `options` are those of `Hosted`."""
    provider, _, name = spec.strip().partition(":") if isinstance(spec, str) else ("", "", "")
    if provider not in PROVIDERS or not name:
        raise UsageError(
            f"{spec!r} names no model. Write provider:name, as in ollama:qwen3. "
            f"The providers are {', '.join(PROVIDERS)}."
        )
    return PROTOCOLS[PROVIDERS[provider].protocol_for(name)](name, provider=provider, **options)
