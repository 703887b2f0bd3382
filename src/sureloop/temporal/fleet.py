"""Submitting runs, waiting for them, and working on them."""

import asyncio
import functools
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from sureloop import Agent, Run, clock
from sureloop.errors import SureloopError, UsageError, log
from sureloop.events import Halted, Restored, Resumed
from sureloop.lowlevel import Invalid, check_types, parse_arguments, sync_twin
from sureloop.models import ToolCall
from sureloop.temporal.relay import Relay
from sureloop.temporal.workflow import Drive, RunWorkflow, model_is_away
from sureloop.text import require_id

T = TypeVar("T")

CALL_SECONDS = 5
_FIRST_PID = os.getpid()


class Fleet:
    """The workers behind one Temporal namespace. It connects on first use.

    `temporal` is host:port or a connected `Client`. By default Temporal's own settings apply, such
    as TEMPORAL_ADDRESS. Fleets with different stores in one namespace each need their own `queue`.
    """

    def __init__(self, temporal: str | Client | None = None, *, queue: str = "sureloop") -> None:
        check_types(temporal=(temporal, str | Client | None))
        require_id("queue", queue)
        self.queue = queue
        self._given = temporal if isinstance(temporal, Client) else None
        self._clients: dict[int, Client] = {}  # By process, since none survives a fork.
        self._address = temporal if isinstance(temporal, str) else None

    async def submit(self, agent: Agent[T], text: str | ToolCall, **options: Any) -> Run[T]:
        """Record a run for a worker to drive, and return at once.

        Text and the options go to `Agent.run`. A `call(...)` goes to `Agent.call`.
        """
        check_types(agent=(agent, Agent))
        if isinstance(text, ToolCall):
            try:
                args = parse_arguments(text.arguments)
            except Invalid as error:
                raise UsageError(f"Cannot submit the call of {text.tool}. {error}") from None
            run = await agent.call(text.tool, args, **options, drive=False)
        else:
            run = await agent.run(text, **options, drive=False)
        if run.status == "running":
            try:
                await self._start(agent, run.id)
            except SureloopError as error:  # Raising would make the caller submit it twice.
                log.warning("run=%s is recorded, and a worker will find it. %s", run.id, error)
        return run

    async def wait(self, agent: Agent[T], run_id: str, *, timeout: float | None = None) -> Run[T]:
        """The run, once it has ended or needs a person, or as it stands after `timeout` seconds.

        A timer or a deferred result needs no person, so this waits through those.
        """
        check_types(agent=(agent, Agent))
        if timeout is not None and not (type(timeout) in (int, float) and timeout >= 0):
            raise UsageError("timeout is a number of seconds, 0 or more.")
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        while _goes_on_by_itself(run := await agent.get(run_id)):
            idle_looks = 0
            # Only the last row is read until there is a new one, or the run has been deleted.
            while len(await agent.store.read(run_id, len(run.events) - 1)) == 1:
                if (left := give_up - time.monotonic()) <= 0:
                    return run
                await asyncio.sleep(min(clock.backoff(idle_looks, 0.02, 0.25), left))
                idle_looks += 1
            if time.monotonic() >= give_up:
                return await agent.get(run_id)
        return run

    async def work(
        self, *agents: Agent[Any], at_once: int = 200, ready: Callable[[], object] = lambda: None
    ) -> None:
        """Drive up to `at_once` runs of each agent, until cancelled. Started writes finish."""
        check_types(at_once=(at_once, int), ready=(ready, Callable))
        for agent in agents:
            check_types(agent=(agent, Agent))
        if not agents or len({agent.name for agent in agents}) < len(agents):
            raise UsageError("A worker needs one or more agents, each with a name of its own.")
        if at_once < 1:
            raise UsageError("at_once must be 1 or more.")
        for agent in agents:
            await agent.store.connect()
        client = await self._connect()
        try:
            request = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(request, retry=True)
        except RPCError as error:
            raise SureloopError(
                f"Temporal refuses this worker: {error.message} Check TEMPORAL_NAMESPACE."
            ) from None

        async with asyncio.TaskGroup() as group:
            for agent in agents:
                group.create_task(_keep(self._worker(client, agent, at_once)))
                group.create_task(Relay(agent, functools.partial(self._start, agent)).serve())
            ready()

    submit_sync = sync_twin(submit)
    wait_sync = sync_twin(wait)

    def _worker(self, client: Client, agent: Agent[Any], at_once: int) -> Worker:
        return Worker(
            client,
            task_queue=f"{self.queue}/{agent.name}",
            workflows=[RunWorkflow],
            activities=[Drive(agent).drive],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,  # So no workflow waits for a worker that has died.
            # More would only queue at a busy server, time out there and be done again.
            max_concurrent_workflow_tasks=8,
            max_concurrent_activities=at_once,
            max_heartbeat_throttle_interval=timedelta(seconds=_silence(agent) / 4),
        )

    async def _start(self, agent: Agent[Any], run_id: str, wake: bool = False) -> None:
        """Open the run's workflow, unless it is open. With `wake`, it looks at the run again."""
        client, queue = await self._connect(), f"{self.queue}/{agent.name}"
        try:
            await client.start_workflow(
                RunWorkflow.run,
                args=[run_id, _silence(agent)],
                id=f"{queue}/{run_id}",
                task_queue=queue,
                start_signal="wake" if wake else None,
                rpc_timeout=timedelta(seconds=CALL_SECONDS),
            )
        except WorkflowAlreadyStartedError:
            pass
        except RPCError as error:
            raise SureloopError(f"Temporal took no workflow: {error.message}") from None

    async def _connect(self) -> Client:
        pid = os.getpid()
        if client := self._given or self._clients.get(pid):
            return client
        try:
            config = ClientConfig.load_client_connect_config()
        except Exception as error:  # The SDK does not export the type that it raises.
            cause = str(error).partition("\n")[0]  # The rest quotes the file, and perhaps a key.
            raise UsageError(
                f"Cannot read Temporal's settings: {cause}. Check TEMPORAL_* and its file."
            ) from None
        address = self._address or config.get("target_host") or "localhost:7233"
        config["target_host"] = address
        try:
            connecting = Client.connect(**config, runtime=_runtime(pid))
            return self._clients.setdefault(pid, await asyncio.wait_for(connecting, CALL_SECONDS))
        except (RuntimeError, ValueError, TimeoutError):
            raise SureloopError(
                f"Cannot reach Temporal at {address}. Start it, or set TEMPORAL_ADDRESS."
            ) from None


def _goes_on_by_itself(run: Run[Any]) -> bool:
    if run.status != "waiting":
        return run.status == "running" or model_is_away(run)
    # No worker wakes a run that was interrupted or restored from a backup.
    changes = (e for e in reversed(run.events) if isinstance(e, Halted | Restored | Resumed))
    last = next(changes, None)
    if isinstance(last, Restored) or (isinstance(last, Halted) and last.reason == "interrupted"):
        return False
    return not any(item.needs_person and not item.expired for item in run.pending)


@functools.cache
def _runtime(pid: int) -> Runtime:
    """The SDK's default may be the parent's in a forked process, and it refuses to use that."""
    return Runtime.default() if pid == _FIRST_PID else Runtime(telemetry=TelemetryConfig())


async def _keep(worker: Worker) -> None:
    """Run a worker until cancelled, and then shut it down."""
    running = asyncio.create_task(worker.run())
    try:
        await asyncio.shield(running)
    finally:
        stopping = asyncio.create_task(worker.shutdown())
        while not running.done():
            # An event loop that ends cancels the SDK's own tasks, and it would wait for them.
            if running.cancelling():
                running.cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running], timeout=0.1)
        stopping.cancel()


def _silence(agent: Agent[Any]) -> float:
    """After how long a silent worker's run goes to another: when its lease ends."""
    return max(getattr(agent.store, "lease", 0.0), 4.0)
