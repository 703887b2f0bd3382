"""Real workers, in processes of their own, on a real Temporal and PostgreSQL."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from fleet import shop
from stores.support import ROOT, python, until
from temporalio.client import Client, WorkflowExecutionStatus

from sureloop import Limits, UsageError
from sureloop.models import ToolCall, call
from sureloop.temporal import Fleet

pytestmark = pytest.mark.temporal
SURELOOP = Path(sys.executable).with_name("sureloop")
SHOP = f"{shop.__file__}:agent"


class Site:
    def __init__(self, url, stack):
        self.url, self.stack = url, stack
        self.fleet = Fleet(queue=secrets.token_hex(6))
        self.agent = shop.agent.using(store=url)

    def command(self, *words):
        return [SURELOOP, *words, "--queue", self.fleet.queue]

    def worker(self, *options, agent="agent"):
        command = self.command("worker", f"{shop.__file__}:{agent}", *options)
        process = self.stack.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        )
        self.stack.callback(process.kill)
        assert process.stderr.readline().startswith("Working for shop")
        return process

    async def run(self, text, **options):
        run = await self.fleet.submit(self.agent, text, **options)
        return await self.fleet.wait(self.agent, run.id)

    async def reaches(self, run, status):
        async def there():
            now = await self.agent.get(run.id)
            return now if now.status == status else None

        return await until(there)

    async def effects(self, count=0):
        async def enough():
            return len(shop.ledger().read_text().splitlines()) >= count

        await until(enough)
        return shop.ledger().read_text().splitlines()

    async def workflow(self, run):
        client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
        return client.get_workflow_handle(f"{self.fleet.queue}/shop/{run.id}")

    def open_gate(self):
        shop.ledger().with_name("open").touch()


@pytest.fixture
def site(postgres_url, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", os.environ["SURELOOP_TEST_TEMPORAL"])
    monkeypatch.setenv("SURELOOP_STORE", postgres_url)
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    shop.ledger().touch()
    with contextlib.ExitStack() as stack:
        yield Site(postgres_url, stack)


async def test_a_waiting_run_holds_no_worker_and_temporal_sees_only_its_id(site):
    site.worker("--at-once", "1")
    run = await site.run("refund PRIVATE")
    assert run.reason == "approval"
    assert (await site.run("greet B")).output == "Done with B."
    workflow = await site.workflow(run)
    await workflow.result()
    history = b"".join(e.SerializeToString() for e in (await workflow.fetch_history()).events)
    assert run.id.encode() in history and b"PRIVATE" not in history
    await site.agent.approve(run.id, run.pending[0].id, by="bob", drive=False)
    assert (await site.fleet.wait(site.agent, run.id)).status == "done"
    assert await site.effects() == ["refund PRIVATE"]


DECIDE_AND_DIE = """
from fleet.shop import agent
from sureloop.events import Decided

def die(event):
    if isinstance(event, Decided):
        os.kill(os.getpid(), 9)

agent.using(on_event=die).approve_sync(*sys.argv[1:], by="bob")
"""


@pytest.mark.parametrize("what", ["refund", "delegate"])
async def test_a_decision_wakes_the_run_though_its_process_dies(site, what):
    site.worker()
    run = await site.run(f"{what} A")
    with python(DECIDE_AND_DIE, run.id, run.pending[0].id) as decider:
        assert decider.wait() == -signal.SIGKILL
    await site.reaches(run, "done")
    assert await site.effects() == ["refund A"]


async def test_a_decision_made_while_the_workflow_is_closing_is_not_lost(site):
    site.worker()

    async def approve_at_once(n):
        run = await site.fleet.submit(site.agent, f"refund {n}")
        while run.status != "waiting":
            run = await site.agent.get(run.id)
        await site.agent.approve(run.id, run.pending[0].id, by="bob", drive=False)
        await site.reaches(run, "done")

    await asyncio.gather(*map(approve_at_once, range(10)))
    assert sorted(await site.effects()) == [f"refund {n}" for n in range(10)]


async def test_an_approval_expires_with_nobody_looking(site):
    site.worker()
    run = await site.fleet.submit(site.agent, "refund A", limits=Limits(approval_seconds=2))
    run = await site.reaches(run, "done")
    assert run.calls[0].outcome == "expired" and await site.effects() == []


async def test_workers_take_up_a_call_a_steer_and_a_timer(site):
    site.worker()
    agent, fleet = site.agent, site.fleet
    recorded = await agent.call("refund", {"order": "A"}, drive=False)
    for run in (recorded, await fleet.submit(agent, call("refund", order="B"))):
        run = await fleet.wait(agent, run.id)
        await agent.approve(run.id, run.pending[0].id, by="bob", drive=False)
        assert (await fleet.wait(agent, run.id)).output == "refunded"

    run = await site.run("delegate C")
    await agent.steer(run.id, "Leave it.", by="ann", drive=False)
    run = await fleet.wait(agent, run.id)
    assert (run.status, run.children[0].calls[0].outcome) == ("done", "skipped")
    assert await site.effects() == ["refund A", "refund B"]

    run = await site.run("sleep 1")
    slept, woke = (e for e in run.events if e.type in ("Suspended", "Finished"))
    assert run.status == "done" and woke.at >= slept.until


async def test_a_deferred_result_comes_by_callback_or_its_time_runs_out(site):
    site.worker()
    run = await site.reaches(await site.fleet.submit(site.agent, "transfer A"), "waiting")
    assert (await site.fleet.wait(site.agent, run.id, timeout=0.1)).reason == "external"
    waiting = asyncio.create_task(site.fleet.wait(site.agent, run.id))
    await site.agent.complete("A", "settled", drive=False)
    assert (await waiting).calls[0].result == "settled"
    assert (await site.run("transfer late")).reason == "unknown_outcome"
    assert await site.effects() == ["transfer A", "transfer late"]
    with pytest.raises(UsageError, match="timeout"):
        await site.fleet.wait(site.agent, run.id, timeout="1")


async def test_a_worker_makes_up_a_notification_that_failed_elsewhere(site):
    await shop.notifying.using(store=site.url).run("refund A")
    site.open_gate()
    site.worker(agent="notifying")
    assert await site.effects(2) == ["the channel is down", "notice refund"]


async def test_an_interrupted_run_is_never_taken_up(site):
    async with contextlib.aclosing(site.agent.stream("look A", run_id="r")) as events:
        await anext(events)
        await site.effects(1)
    stopped = await site.agent.get("r")
    site.worker()
    await site.fleet.submit(site.agent, "look A", run_id="r")
    assert (await site.run("sleep 1")).status == "done"  # So the worker has had time to.
    assert await site.fleet.wait(site.agent, "r") == stopped
    assert stopped.reason == "interrupted"


@pytest.mark.parametrize("what", ["refund", "delegate"])
async def test_a_worker_with_older_code_leaves_a_run_alone_and_backs_off(site, what):
    run = await site.agent.run(f"{what} A")
    run = await site.agent.approve(run.id, run.pending[0].id, by="bob", drive=False)
    older = site.worker(agent="older")
    for _ in range(3):
        assert "lacks the tool refund" in await asyncio.to_thread(older.stderr.readline)
    workflow = await site.workflow(run)

    async def backs_off():
        """Temporal shows the interval only between two attempts."""
        activities = (await workflow.describe()).raw_description.pending_activities
        return any(each.current_retry_interval.seconds >= 2 for each in activities)

    await until(backs_off)
    assert await site.agent.get(run.id) == run
    older.terminate()
    site.worker()
    await site.reaches(run, "done")
    assert await site.effects() == ["refund A"]


@pytest.mark.parametrize("failed_in", ["a worker", "this process"])
async def test_an_unavailable_model_is_tried_again_with_backoff(site, failed_in):
    start = site.agent.run if failed_in == "this process" else None
    run = await (start("away PRIVATE") if start else site.fleet.submit(site.agent, "away PRIVATE"))
    site.worker()
    await site.effects(3 + bool(start))
    description = await (await site.workflow(run)).describe()
    assert b"PRIVATE" not in description.raw_description.SerializeToString()
    site.open_gate()
    run = await site.fleet.wait(site.agent, run.id)
    halts = [event.at for event in run.events if event.type == "Halted"]
    assert run.status == "done" and halts[-1] - halts[-2] > 1.5


async def test_any_other_failure_is_left_for_a_person(site):
    site.worker()
    run = await site.run("broken A")
    workflow = await site.workflow(run)
    await workflow.result()
    assert (await workflow.describe()).status == WorkflowExecutionStatus.COMPLETED
    assert run.reason == "model_error" and await site.effects() == ["broken"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_another_worker_takes_over(site, fate):
    site.agent = shop.agent.using(store=site.url + "?lease=4")
    first = site.worker("--store", site.url + "?lease=4")
    read = await site.fleet.submit(site.agent, "look A")
    write = await site.fleet.submit(site.agent, "ship A")
    await site.effects(2)
    first.send_signal(fate)
    second = site.worker()
    assert (await site.reaches(read, "done")).calls[0].result == second.pid
    assert (await site.reaches(write, "waiting")).reason == "unknown_outcome"
    assert (await site.effects()).count("ship A") == 1


async def test_a_stopped_worker_finishes_its_write_and_hands_the_run_on(site):
    first = site.worker()
    run = await site.fleet.submit(site.agent, "ship A")
    await site.effects(1)
    first.terminate()
    assert first.stderr.readline().startswith("Stopping")
    site.open_gate()
    assert (first.wait(), first.stderr.read()) == (0, "")
    site.worker()
    assert (await site.reaches(run, "done")).calls[0].outcome == "ok"
    assert await site.effects() == ["ship A"]


async def test_a_run_submitted_while_temporal_is_away_is_still_driven(site, caplog):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{nobody.getsockname()[1]}"
        run = await Fleet(address).submit(site.agent, "greet A")
        worker = site.command("worker", SHOP, "--temporal", address)
        refused = subprocess.run(worker, capture_output=True, text=True)
    assert f"Cannot reach Temporal at {address}" in caplog.text
    assert refused.returncode == 2 and len(refused.stderr.splitlines()) == 1
    site.worker()
    await site.reaches(run, "done")


@pytest.mark.parametrize("last", ["pass", "worker.cancel()"])
def test_a_program_can_end_with_its_worker_running(site, last):
    code = f"""
from fleet.shop import agent
from sureloop.temporal import Fleet
async def main():
    fleet = Fleet(queue=sys.argv[1])
    worker = asyncio.create_task(fleet.work(agent))
    print((await fleet.wait(agent, (await fleet.submit(agent, "greet A")).id)).status)
    {last}
asyncio.run(main())"""
    with python(code, site.fleet.queue) as program:
        assert "done" in program.communicate(timeout=60)[0] and program.returncode == 0


async def test_a_fleet_that_has_been_used_survives_a_fork(site):
    code = """
from fleet.shop import agent
from sureloop.temporal import Fleet
fleet = Fleet(queue=sys.argv[1])
fleet.submit_sync(agent, "greet A")
if os.fork() == 0:
    fleet.submit_sync(agent, "greet B", run_id="forked")
    os._exit(0)
sys.exit(os.wait()[1] != 0)"""
    with python(code, site.fleet.queue) as program:
        assert program.wait(60) == 0
    workflow = await site.workflow(await site.agent.get("forked"))
    assert (await workflow.describe()).status == WorkflowExecutionStatus.RUNNING


@pytest.mark.parametrize("name", ["TEMPORAL_PROFILE", "TEMPORAL_TLS_CLIENT_CERT_PATH"])
async def test_bad_temporal_settings_are_one_message(site, monkeypatch, caplog, name):
    monkeypatch.setenv(name, "typo")
    assert (await site.fleet.submit(site.agent, "greet A")).status == "running"
    assert "typo" in caplog.text
    with pytest.raises(UsageError, match=r"typo.*TEMPORAL_"):
        await site.fleet.work(site.agent)


async def test_a_broken_settings_file_is_not_quoted(site, monkeypatch, tmp_path):
    (tmp_path / "temporal.toml").write_text('[profile.default]\napi_key = "HUSH\n')
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    with pytest.raises(UsageError, match="line 2") as raised:
        await site.fleet.work(site.agent)
    assert "HUSH" not in str(raised.value)


def test_an_unknown_namespace_is_one_message(site, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "typo")
    refused = subprocess.run(site.command("worker", SHOP), capture_output=True, text=True)
    assert refused.returncode == 2 and len(refused.stderr.splitlines()) == 1
    assert "typo" in refused.stderr


def test_every_guarantee_holds_while_workers_and_the_database_fail():
    small = [
        "--runs",
        "90",
        "--rate",
        "3",
        "--lease",
        "3",
        "--calm-seconds",
        "1.5",
        "--patience",
        "240",
    ]
    command = [ROOT / "scripts/with-services", sys.executable, ROOT / "benchmarks/fleet.py", *small]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "'crash'" in done.stdout, done.stdout + done.stderr


def test_the_command_line_submits_decides_and_waits(site):
    site.worker()
    submit = site.command("submit", SHOP, "refund A", "--run-id", "r")
    assert subprocess.check_output(submit) == b"r\n"
    waiting = subprocess.run([*submit, "--wait", "--json"], capture_output=True)
    assert (waiting.returncode, json.loads(waiting.stdout)["reason"]) == (3, "approval")
    subprocess.run([SURELOOP, "approve", "r", "--no-drive"], capture_output=True)
    assert subprocess.check_output([*submit, "--wait"]) == b"Done with A.\n"
    assert shop.ledger().read_text() == "refund A\n"


@pytest.mark.parametrize("arguments", ["{", '{"cents": 1, "cents": 900}'])
async def test_a_call_with_broken_arguments_is_not_submitted(site, arguments):
    with pytest.raises(UsageError, match="not valid JSON"):
        await site.fleet.submit(site.agent, ToolCall("pay", arguments))
    assert not await site.agent.runs()
