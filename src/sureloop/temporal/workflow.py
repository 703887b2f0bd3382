"""All that Temporal runs: a workflow with one activity, which drives a run until it rests.

Its history holds the run's id and a few fixed words, and never an exception's text.
"""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sureloop import Agent, Run
from sureloop.errors import MissingCode, RunBusy, UnknownRun, log, safe_text
from sureloop.lowlevel import Summary, wake

BACKOFF = RetryPolicy(initial_interval=timedelta(seconds=1), maximum_interval=timedelta(minutes=1))


@workflow.defn(name="sureloop.run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._due = True

    @workflow.signal
    def wake(self) -> None:
        """The run has changed, perhaps too late for the activity to have seen it."""
        self._due = True

    @workflow.run
    async def run(self, run_id: str, silence: float) -> None:
        while self._due:
            self._due = False
            await workflow.execute_activity(
                "sureloop.drive",
                run_id,
                start_to_close_timeout=timedelta(days=365),  # The run has limits of its own.
                heartbeat_timeout=timedelta(seconds=silence),
                retry_policy=BACKOFF,
            )


def model_is_away(run: Run[Any] | Summary) -> bool:
    return (run.status, run.reason) == ("failed", "model_unavailable")


class Drive:
    def __init__(self, agent: Agent[Any]) -> None:
        self.agent = agent

    @activity.defn(name="sureloop.drive")
    async def drive(self, run_id: str) -> None:
        beating = asyncio.create_task(_beat())
        try:
            run = await wake(self.agent, run_id, retry=True)
        except UnknownRun:
            return
        except MissingCode as error:  # A worker with newer code may take the next attempt.
            log.warning("%s", error)
            raise _again("missing code") from None
        except RunBusy as busy:
            # Its driver may finish, or else its lease will end.
            pause = min(2 ** min(activity.info().attempt - 1, 6), (busy.retry_after or 1) + 0.1)
            raise _again("busy", timedelta(seconds=pause)) from None
        except asyncio.CancelledError:
            if (details := activity.cancellation_details()) and details.cancel_requested:
                raise
            raise _again("interrupted") from None  # This worker is stopping, or was silent.
        except Exception as error:
            log.warning("run=%s will be tried again: %s", run_id, safe_text(error))
            raise _again(type(error).__name__) from None
        finally:
            beating.cancel()
        if model_is_away(run) or run.status == "running":
            raise _again(run.reason or run.status)


def _again(why: str, after: timedelta | None = None) -> ApplicationError:
    return ApplicationError(why, next_retry_delay=after, category=ApplicationErrorCategory.BENIGN)


async def _beat() -> None:
    silence = activity.info().heartbeat_timeout
    while silence:
        await asyncio.sleep(silence.total_seconds() / 4)
        activity.heartbeat()
