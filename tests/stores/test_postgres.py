"""Leases, outages and messages, which only a server has."""

import asyncio
import contextlib
import gc
import signal
import socket
import time
import traceback
from urllib.parse import urlsplit

import pytest
from stores.support import add, once_free, own_server, python, sql, until

from sureloop import Agent, tool
from sureloop.errors import RunBusy, StoreError, UsageError
from sureloop.models import Planner, call
from sureloop.stores import Query, open_store, postgres_pool

needs_server = pytest.mark.postgres
OTHERS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() "
    "AND backend_type = 'client backend'"
)


@needs_server
async def test_thousands_of_leases_outlast_a_blocked_event_loop(postgres_url):
    db = open_store(postgres_url + "?lease=4")
    claims = await asyncio.gather(*(db.claim(f"run {n}") for n in range(3000)))
    time.sleep(5)
    assert all(claim.held() for claim in claims)
    with pytest.raises(RunBusy, match=r"lease ends in [1-4] s") as busy:
        await open_store(postgres_url).claim("run 2999")
    assert 0 < busy.value.retry_after <= 4


@needs_server
async def test_the_server_refuses_an_append_under_a_lost_lease(postgres_url):
    db = open_store(postgres_url)
    old = await db.claim("run r")
    await sql(postgres_url, "UPDATE sureloop.claims SET expires = now()")
    with pytest.raises(RunBusy):
        await add(db, "r", 1, "lapsed", claim=old)
    new = await db.claim("run r")
    with pytest.raises(RunBusy):
        await add(db, "r", 1, "taken over", claim=old)
    await old.release()
    assert await add(db, "r", 1, "new", claim=new)


@needs_server
async def test_a_claim_that_is_cancelled_or_abandoned_does_not_stay(postgres_url):
    db = open_store(postgres_url + "?lease=3600")
    asking = asyncio.create_task(db.claim("run r"))
    await asyncio.sleep(0)
    asking.cancel()
    await asyncio.wait([asking])
    assert (await db.claim("run r")).held()
    brief = open_store(postgres_url + "?lease=1")
    await brief.claim("run s")
    assert await once_free(db.claim, "run s")


FROZEN = """
import signal
from sureloop import Agent, RunBusy, tool
from sureloop.models import Planner
from sureloop.models import call

@tool(effect="write", approval=False)
def pay() -> str:
    "Pay."
    print("paid")
    return "paid"

def freeze(event):
    if event.type == sys.argv[2]:
        print("freezing")
        signal.raise_signal(signal.SIGSTOP)

model = Planner(lambda request: call("pay") if len(request.messages) == 1 else "Done")
agent = Agent("a", model=model, tools=[pay], store=sys.argv[1], on_event=freeze)
try:
    agent.run_sync("Pay", run_id="r")
except RunBusy:
    print("stopped")
"""


@needs_server
@pytest.mark.parametrize("taken_over", [False, True])
@pytest.mark.parametrize("after", ["Started", "Attempted"])
async def test_a_driver_frozen_past_its_lease_starts_no_write(postgres_url, after, taken_over):
    async def lapsed():
        return await sql(postgres_url, "SELECT expires < now() FROM sureloop.claims")

    with python(FROZEN, postgres_url + "?lease=2", after) as driver:
        assert driver.stdout.readline() == "freezing\n"
        await until(lapsed)
        if taken_over:
            await open_store(postgres_url).claim("run r")
        driver.send_signal(signal.SIGCONT)
        assert driver.communicate() == ("stopped\n", "")


@needs_server
async def test_thousands_of_runs_share_a_few_connections_that_go_with_the_store(postgres_url):
    async def answer(request):
        await everybody.wait()
        return "Done"

    async def closed():
        gc.collect()
        return await sql(postgres_url, f"SELECT count(*) {OTHERS}") == 0

    everybody = asyncio.Barrier(2000)
    agent = Agent("a", model=Planner(answer, timeout=120), store=postgres_url)
    runs = await asyncio.gather(*(agent.run("Hi") for _ in range(2000)))
    assert {run.status for run in runs} == {"done"}
    await asyncio.gather(*(agent.runs(limit=3) for _ in range(50)))
    assert 0 < await sql(postgres_url, f"SELECT count(*) {OTHERS}") <= 6
    del agent
    await until(closed)


class Wire:
    """A relay to the server that can drop a reply, and the connection with it."""

    def __init__(self, url):
        self.server = urlsplit(url)
        self.drop_reply_to = None
        self.dropped = 0
        self.meanwhile = None

    @contextlib.asynccontextmanager
    async def open(self):
        async with await asyncio.start_server(self.relay, "127.0.0.1", 0) as relay:
            port = relay.sockets[0].getsockname()[1]
            yield self.server.geturl().replace(f":{self.server.port}/", f":{port}/")

    async def relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server.port)
        doomed = False

        async def forward():
            nonlocal doomed
            while data := await from_client.read(65536):
                if self.drop_reply_to and self.drop_reply_to in data:
                    doomed, self.drop_reply_to = True, None
                to_server.write(data)

        forwarding = asyncio.create_task(forward())
        with contextlib.closing(to_client), contextlib.closing(to_server):
            with contextlib.suppress(asyncio.CancelledError):
                while (data := await from_server.read(65536)) and not doomed:
                    to_client.write(data)
            forwarding.cancel()
            self.dropped += doomed
            if doomed and self.meanwhile:
                await self.meanwhile()


@needs_server
async def test_a_commit_whose_reply_is_lost_counts_once(postgres_url):
    wire, direct = Wire(postgres_url), open_store(postgres_url)
    async with wire.open() as url:
        db = open_store(url)
        wire.drop_reply_to = b"run r"
        claim = await db.claim("run r")
        wire.drop_reply_to = b"first"
        assert await add(db, "r", 1, "first", claim=claim)
        wire.drop_reply_to, wire.meanwhile = b"second", lambda: add(direct, "r", 4, "theirs")
        assert await add(db, "r", 2, "second", "third", claim=claim)
        wire.drop_reply_to, wire.meanwhile = b"too late", None
        assert not await add(db, "r", 4, "too late", claim=claim)
    assert wire.dropped == 4
    assert await direct.read("r") == ["first", "second", "third", "theirs"]


@needs_server
@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_live_runs_outlast_a_restart_of_the_server(mode):
    paid, told = [], []

    @tool(effect="write", approval=False)
    async def pay(who: str, n: int) -> str:
        """Pay."""
        paid.append((who, n))
        if len(paid) == 400:
            restart.append(asyncio.create_task(server.control("restart", "--mode", mode)))
        return "paid"

    async def decide(request):
        n = len(request.messages) // 2
        if n > 12 and not (restart and restart[0].done()):
            await asyncio.sleep(0.2)
        return call("pay", who=request.messages[0].text, n=n) if n < 20 else "Done"

    with own_server() as server:
        # A server that is set to lose its last commits must not lose ours.
        await sql(server.url, "ALTER SYSTEM SET synchronous_commit = off")
        await server.control("reload")
        restart, url = [], server.url + "?lease=120"
        agent = Agent("a", model=Planner(decide), tools=[pay], store=url, on_event=told.append)
        runs = await asyncio.gather(*(agent.run(str(n)) for n in range(50)))
        await restart[0]
        assert {run.status for run in runs} == {"done"}
        assert len(paid) == len(set(paid)) == 1000
        for run in runs:
            stored = (await agent.get(run.id)).events
            assert list(stored) == [event for event in told if event.run_id == run.id]


@needs_server
async def test_a_long_outage_ends_leases_and_is_one_message(monkeypatch):
    monkeypatch.setitem(postgres_pool.Pool.fetch.__kwdefaults__, "timeout", 2)

    async def lapsed():
        return not claim.held()

    with own_server() as server:
        db = open_store(server.url + "?lease=2")
        claim = await db.claim("run r")
        await server.control("stop", "--mode", "immediate")
        with pytest.raises(StoreError, match="does not answer"):
            await add(db, "r", 1, "a", claim=claim)
        await until(lapsed)
        await claim.release()
        await server.control("start")
        assert await add(db, "r", 1, "a", claim=await once_free(db.claim, "run r"))


@needs_server
async def test_everything_is_in_one_schema_that_a_plain_role_can_use(postgres_url):
    await add(open_store(postgres_url), "r", 1, "a")
    public = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"
    assert await sql(postgres_url, public) == 0
    as_reader = open_store(postgres_url + "?role=pg_read_all_data")
    assert await as_reader.read("r") == ["a"]
    with pytest.raises(StoreError, match=r"permission denied.*Grant"):
        await add(as_reader, "r", 2, "b")


@needs_server
async def test_a_deleted_run_leaves_no_row(postgres_url):
    db = open_store(postgres_url)
    await add(db, "r", 1, "a", "b")
    await db.delete(["r"])
    assert await sql(postgres_url, "SELECT count(*) FROM sureloop.events") == 0


@needs_server
async def test_a_newer_format_is_refused(postgres_url):
    await open_store(postgres_url).find(Query())
    await sql(postgres_url, "UPDATE sureloop.format SET version = version + 1")
    with pytest.raises(StoreError, match=r"newer than .* Upgrade"):
        await open_store(postgres_url + "?lease=9").read("r")


@needs_server
async def test_a_schema_that_holds_something_else_is_left_alone(postgres_url):
    await sql(postgres_url, "CREATE SCHEMA sureloop CREATE TABLE events (mine int)")
    with pytest.raises(StoreError, match="something other"):
        await open_store(postgres_url).read("r")
    assert await sql(postgres_url, "SELECT to_regclass('sureloop.summaries')") is None


async def refusal(url):
    with pytest.raises((StoreError, UsageError)) as caught:
        await open_store(url).read("r")
    return "".join(traceback.format_exception(caught.value))


@needs_server
async def test_a_wrong_password_or_database_is_named_without_the_password(postgres_url):
    password = urlsplit(postgres_url).password
    wrong = await refusal(postgres_url.replace(password, password + "x"))
    missing = await refusal(postgres_url + "x")
    assert "Check the user and the password" in wrong and "does not exist. Create it" in missing
    assert password not in wrong + missing


@needs_server
async def test_an_unknown_option_is_named(postgres_url):
    message = await refusal(postgres_url + "?colour=red")
    assert '"colour". Remove it from the URL.' in message


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("u:HUSH@HOST/db", "Check the URL and the server"),
        ("u:HUSH%40HUSH@HOST/db?lease=3", "Check the URL and the server"),
        ("HOST/db?user=u&password=HUSH&sslpassword=HUSH", "Check the URL and the server"),
        ("u:HUSH@HUSH@HOST/db", "percent-encode"),
        ("u:HUSH/HUSH@HOST/db", "percent-encode"),
        ("u:HUSH?HUSH=@HOST/db", "percent-encode"),
        ("u:HUSH#HUSH@HOST/db", "percent-encode"),
        ("u:[HUSH@HOST/db", "percent-encode"),
        ("HOST/db?password=HUSH&HUSH", "percent-encode"),
        ("u:HUSH/db", "percent-encode"),
        ("u:HUSH@HOST/db?sslmode=perhaps", "parameter"),
        ("u:HUSH@HOST/db?lease=soon", "lease"),
        ("u:HUSH@HOST/db?lease=0", "lease"),
        ("u:HUSH@HOST/db?connect_timeout=soon", "connect_timeout"),
    ],
)
async def test_a_bad_url_is_one_message_without_the_password(url, fix):
    with socket.socket() as nobody:  # Bound, and so ours, but not listening.
        nobody.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{nobody.getsockname()[1]}"
        message = await refusal("postgresql://" + url.replace("HOST", host))
    assert fix in message and "HUSH" not in message


@needs_server
@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_a_commit_gets_its_answer_when_every_other_task_is_cancelled(postgres_url, turns):
    db = open_store(postgres_url)
    await db.connect()
    before = asyncio.all_tasks()
    commit = asyncio.create_task(add(db, "r", 1, "a"))
    for _ in range(turns):
        await asyncio.sleep(0)
    for task in asyncio.all_tasks() - before - {commit}:
        task.cancel()
    assert await asyncio.wait_for(commit, 30) and await db.read("r") == ["a"]
