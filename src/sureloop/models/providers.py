"""The providers that a model string can name: one row each."""

import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from sureloop.errors import ModelError, UsageError

BAD_URL = "The base URL must look like https://host/v1, with no user name or password in it."


@dataclass(frozen=True)
class Provider:
    """Where a provider is, which key it takes, and what it wants beyond its protocol."""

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
    structured_output: bool = True
    reports_cost: bool = False
    pdf_part: str = "file"  # The kind of Chat Completions content that carries a PDF.
    user_may_follow_result: bool = True
    # For a provider whose address depends on the model: from the one given, if any, and the model.
    locate: Callable[[str, str], str] | None = None
    unknown_model: str = "Check the model's name and the base URL."
    unreachable: str = "Check the base URL and the network."

    def protocol_for(self, model: str) -> str:
        """The clouds serve each vendor's models in that vendor's protocol."""
        if self.name in ("bedrock", "vertex") and "claude" in model:
            return "anthropic"
        return "responses" if self.name == "bedrock" and "gpt-" in model else self.protocol

    def base_url(self, model: str) -> str:
        """The address from the environment, or else the usual one."""
        url = first_set(self.url_variables)
        if self.locate:
            return self.locate((url or self.url).rstrip("/"), model)
        if not url and not self.url:
            raise ModelError(f"{self.name} has no address. Set {self.url_variables[0]}.")
        if url and self.root and not urlsplit(url).path.strip("/"):
            return url.rstrip("/") + self.root
        return url or self.url


def _ollama_url(host: str, model: str) -> str:
    """Read OLLAMA_HOST as Ollama does: the scheme, the host and the port are all optional."""
    if "://" not in host:
        parts = urlsplit(f"//{host}")
        name = "" if parts.hostname else "127.0.0.1"
        host = f"http://{name}{parts.netloc}{'' if parts.port else ':11434'}{parts.path}"
    return host.rstrip("/").removesuffix("/v1") + "/v1"


def _cloud_name(variables: tuple[str, ...], default: str = "") -> str:
    """A region or a project. It becomes part of the address that the key is sent to."""
    name = first_set(variables) or default
    if not re.fullmatch(r"([a-z0-9.-]+:)?[a-z0-9-]+", name):
        raise ModelError(f"The model has no address. Set {variables[0]} to a valid name.")
    return name


def _bedrock_url(given: str, model: str) -> str:
    if urlsplit(given).path:
        return given
    regions = "AWS_REGION", "AWS_DEFAULT_REGION"
    origin = given or f"https://bedrock-mantle.{_cloud_name(regions)}.api.aws"
    if "claude" in model:
        return f"{origin}/anthropic"
    return f"{origin}/openai/v1" if re.search(r"gpt-(?!oss)", model) else f"{origin}/v1"


def _vertex_url(given: str, model: str) -> str:
    if "/projects/" not in given:
        project = _cloud_name(("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"))
        location = _cloud_name(("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"), "global")
        hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        host = hosts.get(location, f"{location}-aiplatform")
        origin = given.removesuffix("/v1") or f"https://{host}.googleapis.com"
        given = f"{origin}/v1/projects/{project}/locations/{location}"
    place = given.removesuffix("/endpoints/openapi")
    return f"{place}/publishers/anthropic" if "claude" in model else f"{place}/endpoints/openapi"


def _row(name: str, protocol: str, url: str, **details: Any) -> Provider:
    usual: dict[str, Any] = {
        "key_variables": (f"{name.upper()}_API_KEY",),
        "url_variables": (f"{name.upper()}_BASE_URL",),
        "prices": name,
    }
    return Provider(name, protocol, url, **usual | details)


_UNSIGNED = {"thought_signature": "skip_thought_signature_validator"}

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
            pdf_part="image_url",
            unsigned={"calls": [{"google": _UNSIGNED}]},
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
            pdf_part="document_url",
            user_may_follow_result=False,
        ),
        _row(
            "deepseek",
            "chat",
            "https://api.deepseek.com",
            unsigned={"reasoning_content": ""},
            structured_output=False,
        ),
        _row("openrouter", "chat", "https://openrouter.ai/api/v1", reports_cost=True),
        _row(
            "ollama",
            "ollama",
            "http://127.0.0.1:11434/v1",
            url_variables=("OLLAMA_HOST",),
            prices=None,
            locate=_ollama_url,
            needs_key=False,
            unknown_model="Fetch it with `ollama pull`, or pick one from `ollama list`.",
            unreachable="Start it with `ollama serve`, or set OLLAMA_HOST.",
        ),
        _row("braintrust", "chat", "https://gateway.braintrust.dev", prices=""),
        _row(
            "bedrock",
            "chat",
            "",
            key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
            prices="aws",
            locate=_bedrock_url,
            unknown_model="Check its id, and that AWS_REGION offers it.",
        ),
        _row(
            "vertex",
            "chat",
            "",
            key_variables=("VERTEX_ACCESS_TOKEN",),
            prices="google",
            pdf_part="image_url",
            unsigned={"calls": [{"google": _UNSIGNED, "vertex": _UNSIGNED}]},
            locate=_vertex_url,
            unknown_model="Check its name, and that GOOGLE_CLOUD_LOCATION offers it.",
        ),
    )
}

# The first of these whose key is set serves when nobody names a model.
DEFAULTS = ("openai:gpt-6-luna", "anthropic:claude-haiku-4-5", "braintrust:gpt-6-luna")


def from_environment() -> str | None:
    """A model string for the first key that is set: OpenAI's, Anthropic's, then Braintrust's."""
    for spec in DEFAULTS:
        if first_set(PROVIDERS[spec.partition(":")[0]].key_variables):
            return spec
    return None


def first_set(variables: tuple[str, ...]) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def choose(name: str | None, base_url: str | None, default: str) -> Provider:
    """The provider that a model's options mean. `default` applies if they name none."""
    if name is not None and name not in list(PROVIDERS):
        raise UsageError(f"Unknown provider {name!r}. Use one of {', '.join(PROVIDERS)}.")
    named = PROVIDERS[name or default]
    if base_url is None:
        return named
    try:
        if not re.match(r"https?://[^/@]+(/|$)", base_url) or urlsplit(base_url).port == 0:
            raise ValueError
    except (ValueError, TypeError):
        raise UsageError(BAD_URL) from None
    owner = _owner_of(base_url, named.protocol)
    if name and owner is not named:  # It keeps its rules and prices, but not its key.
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
