"""PostgreSQL as providers offer it: behind a pooler, over TLS, with options for other clients."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from stores.support import add, call_row, hold, ids, sql, until

from sureloop.errors import StoreError
from sureloop.stores import CallQuery, Changes, Query, open_store

pytestmark = pytest.mark.postgres
PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@pytest.fixture
def folder():
    """Unlike `tmp_path`, another user can reach it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
async def pooled_url(postgres_url, folder):
    """A PgBouncer in transaction mode, with two sessions and the certificate folder/server.crt."""
    if not (PGBOUNCER and shutil.which("openssl")):
        pytest.skip("needs pgbouncer and openssl")
    server = urlsplit(postgres_url)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    certify += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out server.crt"
    subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
    (folder / "key").chmod(0o644)
    (folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
    (folder / "settings").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\nclient_tls_sslmode = allow\n"
        "client_tls_key_file = key\nclient_tls_cert_file = server.crt\n"
    )
    url = postgres_url.replace(f":{server.port}/", f":{port}/")

    async def answers():
        with suppress(OSError):
            return await sql(url, "SELECT 1")

    as_user = ["--user=nobody"] * (os.geteuid() == 0)
    with subprocess.Popen([PGBOUNCER, "--quiet", *as_user, "settings"], cwd=folder) as pooler:
        try:
            await until(answers, 20)
            yield url
        finally:
            pooler.kill()


async def test_a_pooler_in_transaction_mode_serves_and_its_sessions_stay_clean(pooled_url, folder):
    db = open_store(pooled_url + "?lease=2")

    async def work(id):
        claim = await db.claim(f"run {id}")
        keep = Changes([call_row(id, id, result=f"paid {id}", keys=(id,))], [hold("k", id, 1)])
        assert await add(db, id, 1, "a", claim=claim, keep=keep)
        assert ids(await db.calls(CallQuery(text=id, limit=1))) == [id]
        assert await db.read(id) == ["a"] and await db.calls_with([id], 1)
        await claim.release()

    await asyncio.gather(*(work(f"r{n}") for n in range(20)))
    await db.delete(["r0"])
    await db.put("c", "k", "v")
    await db.snapshot(str(folder / "backup.db"))
    assert (await db.reserved("k", 0)).total == 20 and len(await db.find(Query())) == 19
    left = (
        "SELECT (SELECT count(*) FROM pg_prepared_statements) + count(*) FROM pg_settings"
        " WHERE name IN ('jit', 'enable_seqscan', 'synchronous_commit') AND source = 'session'"
    )
    assert [await sql(pooled_url, left) for _ in range(4)] == [0] * 4


async def test_certificates_are_checked_as_the_url_asks(pooled_url, folder, monkeypatch):
    async def connect(options):
        await open_store(f"{pooled_url}?{options}").connect()

    monkeypatch.setenv("HOME", str(folder))
    await connect("sslmode=require&channel_binding=require&connect_timeout=30&pgbouncer=true")
    await connect("sslmode=verify-full&sslrootcert=~/server.crt")
    system = ["sslrootcert=system", "sslmode=verify-full"]
    for options, words in {
        **dict.fromkeys(system, "certificate is not trusted"),
        "sslmode=verify-ca": "needs a CA file",
        "sslmode=verify-full&sslrootcert=none.crt": "none.crt, and there is no such file",
        f"sslmode=verify-full&sslrootcert={folder}/users": "certificate files",
    }.items():
        with pytest.raises(StoreError, match=words):
            await connect(options)
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "server.crt"))
    for options in system:
        await connect(options)


async def test_a_server_without_tls_is_named(postgres_url):
    with pytest.raises(StoreError, match="does not offer it"):
        await open_store(postgres_url + "?sslmode=require").connect()


async def test_the_databases_own_isolation_level_does_not_matter(postgres_url):
    name = urlsplit(postgres_url).path[1:]
    await sql(
        postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = serializable"
    )
    stores = [open_store(f"{postgres_url}?lease={n}") for n in range(5, 9)]
    for seq in range(1, 6):
        assert sum(await asyncio.gather(*(add(db, "r", seq, "same") for db in stores))) == 1
