import os
import secrets
import signal

import pytest

from sureloop.concurrency import run_sync

# A shell starts background jobs with Ctrl-C ignored, which commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_stray_store(tmp_path, monkeypatch):
    """A test that names no store gets one of its own, and never the developer's."""
    monkeypatch.setenv("SURELOOP_STORE", str(tmp_path / "default.db"))
    monkeypatch.delenv("SURELOOP_MODEL", raising=False)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, tmp_path):
    """An empty store of each kind, as the string that a user would give."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def postgres_url():
    import asyncpg

    server, name = os.environ["SURELOOP_TEST_POSTGRES"], f"test_{secrets.token_hex(6)}"

    async def execute(sql):
        connection = await asyncpg.connect(server)
        await connection.execute(sql)
        await connection.close()

    run_sync(execute(f"CREATE DATABASE {name}"))
    yield f"{server.rpartition('/')[0]}/{name}"
    run_sync(execute(f"DROP DATABASE {name} WITH (FORCE)"))
