"""The providers that a model string can name: one row each."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from sureloop.errors import ModelError, UsageError

BAD_URL = "The base URL must look like https://host/v1, with no user name or password in it."


@dataclass(frozen=True)
class Provider:
    """Where a provider is, what unlocks it, and what it wants beyond its protocol."""

    name: str
    protocol: str
    url: str = ""
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    prices: str | None = None  # Its id in genai-prices, or "" to go by the model's name alone.
    root: str = ""  # The API's path, where the provider's own tools take an address without it.
    needs_key: bool = True
    key_header: str = "authorization"
    settings: Mapping[str, Any] = field(default_factory=dict)
    # What it demands in place of reasoning, on calls that another model made.
    unsigned: Mapping[str, Any] = field(default_factory=dict)
    unknown_model: str = "Check the model's name and the base URL."
    unreachable: str = "Check the base URL and the network."

    def base_url(self) -> str:
        """The address from the environment, or else the usual one."""
        url = first_set(self.url_variables)
        if not url and not self.url:
            raise ModelError(f"{self.name} has no address. Set {self.url_variables[0]}.")
        if url and self.name == "ollama":
            return _ollama_url(url)
        if url and self.root and not urlsplit(url).path.strip("/"):
            return url.rstrip("/") + self.root
        return url or self.url


def _row(name: str, protocol: str, url: str, **details: Any) -> Provider:
    usual: dict[str, Any] = {
        "key_variables": (f"{name.upper()}_API_KEY",),
        "url_variables": (f"{name.upper()}_BASE_URL",),
        "prices": name,
    }
    return Provider(name, protocol, url, **usual | details)


PROVIDERS = {
    provider.name: provider
    for provider in (
        _row(
            "openai",
            "responses",
            "https://api.openai.com/v1",
            settings={"store": False},
            unknown_model="Check its name, and that the server speaks the Responses API.",
        ),
        _row(
            "anthropic",
            "anthropic",
            "https://api.anthropic.com",
            key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ),
        _row(
            "gemini",
            "chat",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            prices="google",
            unsigned={
                "calls": [{"google": {"thought_signature": "skip_thought_signature_validator"}}]
            },
        ),
        _row(
            "azure",
            "responses",
            "",
            key_variables=("AZURE_OPENAI_API_KEY",),
            url_variables=("AZURE_OPENAI_ENDPOINT",),
            root="/openai/v1",
            key_header="api-key",
            unknown_model="Give the name of a deployment, and check AZURE_OPENAI_ENDPOINT.",
        ),
        _row("groq", "chat", "https://api.groq.com/openai/v1", root="/openai/v1"),
        _row(
            "mistral",
            "chat",
            "https://api.mistral.ai/v1",
            root="/v1",
            settings={"stream_options": None},
        ),
        _row("deepseek", "chat", "https://api.deepseek.com", unsigned={"reasoning_content": ""}),
        _row("openrouter", "chat", "https://openrouter.ai/api/v1"),
        _row(
            "ollama",
            "chat",
            "http://127.0.0.1:11434/v1",
            url_variables=("OLLAMA_HOST",),
            prices=None,
            needs_key=False,
            unknown_model="Fetch it with `ollama pull`, or pick one from `ollama list`.",
            unreachable="Start it with `ollama serve`, or set OLLAMA_HOST.",
        ),
        _row("braintrust", "chat", "https://gateway.braintrust.dev", prices=""),
    )
}

# The first of these whose key is set serves when nobody names a model.
DEFAULTS = ("openai:gpt-5-mini", "anthropic:claude-haiku-4-5", "braintrust:gpt-5-mini")


def from_environment() -> str | None:
    """A model string for the first key that is set: OpenAI's, Anthropic's, then Braintrust's."""
    for spec in DEFAULTS:
        if first_set(PROVIDERS[spec.partition(":")[0]].key_variables):
            return spec
    return None


def first_set(variables: tuple[str, ...]) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def choose(name: str | None, base_url: str | None, home: str) -> Provider:
    """The provider that a model's options mean. `home` is its protocol's own."""
    if name is not None and name not in PROVIDERS:
        raise UsageError(f"Unknown provider {name!r}. Use one of {', '.join(PROVIDERS)}.")
    named = PROVIDERS[name or home]
    if base_url is None:
        return named
    try:
        if not re.match(r"https?://[^/@]+(/|$)", base_url) or urlsplit(base_url).port == 0:
            raise ValueError
    except (ValueError, TypeError):
        raise UsageError(BAD_URL) from None
    owner = _owner_of(base_url, named.protocol)
    if name and owner is not named:  # Its ways and its prices, but not its key.
        owner = replace(named, key_variables=(), needs_key=False)
    return replace(owner, url=base_url, url_variables=())


def _owner_of(url: str, protocol: str) -> Provider:
    """The provider that owns an address. No key in the environment belongs to an unknown one."""
    parts = urlsplit(url)
    for provider in PROVIDERS.values():
        if urlsplit(provider.url)[:2] == parts[:2]:
            return provider
    host = parts.hostname or ""
    return Provider("local" if is_loopback(host) else host, protocol, url, needs_key=False)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _ollama_url(host: str) -> str:
    """Read OLLAMA_HOST as Ollama does: the scheme, the host and the port are all optional."""
    if "://" not in host:
        parts = urlsplit(f"//{host}")
        name = "" if parts.hostname else "127.0.0.1"
        host = f"http://{name}{parts.netloc}{'' if parts.port else ':11434'}{parts.path}"
    return host.rstrip("/").removesuffix("/v1") + "/v1"
