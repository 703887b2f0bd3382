"""The MCP project's own mcp-server-git, on a scratch repository."""

import os
import signal
import subprocess
import sys

import pytest

from sureloop import Agent
from sureloop.mcp import Server
from sureloop.models import Planner, call


def build(repo, on_event=None):
    steps = [
        call("git__git_status", repo_path=repo),
        call("git__git_commit", repo_path=repo, message="Add the note"),
        "Committed.",
    ]
    command = [sys.executable, "-m", "mcp_server_git", "--repository", repo]
    server = Server("git", command, reads=["git_status"], allow=["git_commit"])
    model = Planner(lambda request: steps[len(request.calls)])
    return Agent("committer", model=model, tools=[server], on_event=on_event)


def git(repo, *words):
    return subprocess.check_output(["git", "-C", repo, *words], text=True)


@pytest.mark.parametrize("moment", ["Decided", "during the write", "Finished"])
def test_a_read_runs_freely_and_a_write_happens_once_across_kill_9(repo, moment):
    agent = build(repo)
    with agent.tools[0]:
        run = agent.run_sync("Commit the note")
        assert "note.txt" in run.calls[0].result
        assert run.reason == "approval" and git(repo, "rev-list", "--all") == ""

        approver = subprocess.Popen(
            [sys.executable, "-P", __file__, repo, moment, run.id, run.pending[0].id]
        )
        assert approver.wait() == -signal.SIGKILL
        run = agent.resume_sync(run.id)
        if moment == "during the write":
            assert run.reason == "unknown_outcome"
            run = agent.settle_sync(run.id, run.pending[0].id, happened=True, by="bob")
    assert (run.status, run.calls[1].attempts) == ("done", 1)
    assert git(repo, "log", "--format=%s") == "Add the note\n"


if __name__ == "__main__":
    folder, moment, *ids = sys.argv[1:]
    if moment == "during the write":  # Once the commit exists, and before the server can reply.
        with open(f"{folder}/.git/hooks/post-commit", "w") as hook:
            hook.write(f'#!/bin/sh\nrm "$0"; kill -9 {os.getpid()}\n')
        os.chmod(hook.name, 0o700)
    dying = build(folder, lambda event: event.type == moment and os.kill(os.getpid(), 9))
    dying.approve_sync(*ids, by="bob")
