"""A PostgreSQL URL as providers give it out, turned into what asyncpg accepts."""

import math
import os
import re
import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from sureloop.errors import UsageError, log

LEASE_SECONDS = 15.0
CONNECT_SECONDS = 10.0
_HOSTS = re.compile(r"(?:(?:\[[^]]*\]|[^:,]*+)(?::\d+)?(?:,|$))++")
# Options for libpq, Prisma and Supabase. asyncpg would send them to the server, which refuses them.
_FOR_OTHER_CLIENTS = re.compile(
    "channel_binding|keepalives.*|tcp_user_timeout|gssencmode|sslsni|sslcompression"
    "|fallback_application_name|pgbouncer|connection_limit|pool_timeout|pool_mode|supa"
)
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


@dataclass(frozen=True)
class Address:
    """Where a store is, and how to connect to it."""

    place: str  # The URL for messages.
    lease: float
    timeout: float
    _server: str = field(repr=False)
    _options: dict[str, str] = field(repr=False)

    def arguments(self) -> dict[str, Any]:
        """For `asyncpg.connect`. It reads files, and raises a `UsageError` for a missing one."""
        options, tls = dict(self._options), None
        given = {name: options.get(name) or os.getenv(f"PG{name.upper()}") for name in _TLS_FILES}
        mode = options.get("sslmode") or os.getenv("PGSSLMODE")
        files = {name: os.path.expanduser(path) for name, path in given.items() if path}
        own_root = "sslrootcert" in files or os.path.exists(
            os.path.expanduser("~/.postgresql/root.crt")
        )
        if system := given["sslrootcert"] == "system" or (mode == "verify-full" and not own_root):
            files.pop("sslrootcert", None)
        for name, path in files.items() if mode != "disable" else ():
            if not os.path.isfile(path):
                raise UsageError(f"{name} names {path}, and there is no such file. Correct it.")
        if system:  # As in libpq, this always checks the server's name too.
            tls = ssl.create_default_context()
            if "sslcert" in files:
                password = options.get("sslpassword", "")
                tls.load_cert_chain(files["sslcert"], files.get("sslkey"), password)
        return {"dsn": _join(self._server, options | files), "ssl": tls, "timeout": self.timeout}


def parse(url: str) -> Address:
    try:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
        user, at, host = parts.netloc.rpartition("@")
        # Otherwise part of the password could pass for a host, a port or a path, and be shown.
        if "#" in url or url.count("@") != len(at) or not _HOSTS.fullmatch(host):
            raise ValueError
    except ValueError:
        raise UsageError(
            "The store's URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "and percent-encode any of @ / ? # & [ ] in the user or the password."
        ) from None
    shown = {name: value for name, value in options.items() if "password" not in name.lower()}
    place = _join(f"{parts.scheme}://{user.partition(':')[0]}{at}{host}{parts.path}", shown)
    lease = _seconds(options, "lease", LEASE_SECONDS, least=0.1)
    timeout = _seconds(options, "connect_timeout", CONNECT_SECONDS, least=0) or 3600
    verified = options.get("sslmode") == "verify-full" or options.get("sslrootcert") == "system"
    if options.get("channel_binding") == "require" and not verified:
        log.warning(
            "channel_binding in the store's URL is ignored, because asyncpg lacks it. "
            "Use sslmode=verify-full to check the server's identity."
        )
    kept = {key: value for key, value in options.items() if not _FOR_OTHER_CLIENTS.fullmatch(key)}
    return Address(place, lease, timeout, f"{parts.scheme}://{parts.netloc}{parts.path}", kept)


def _seconds(options: dict[str, str], name: str, default: float, least: float) -> float:
    try:
        seconds = float(options.pop(name, default))
    except ValueError:
        seconds = math.nan
    if not least <= seconds <= 3600:
        raise UsageError(f"{name} in the store's URL must be seconds, from {least} to 3600.")
    return seconds


def _join(server: str, options: dict[str, str]) -> str:
    return f"{server}?{urlencode(options)}".removesuffix("?")
