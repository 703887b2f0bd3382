import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
def test_requests_overlap_under_gunicorns_gevent_worker(store, options, tmp_path):
    env = os.environ | {"SURELOOP_STORE": store, "HOME": str(tmp_path)}
    users = [f"user{n}" for n in range(8)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--worker-class", "gevent", *options]
        command += ["--bind", f"fd://{listener.fileno()}", "--timeout", "200"]
        command += ["--pythonpath", Path(__file__).with_name("programs"), "gevent_site"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(
                command, env=env, cwd=tmp_path, pass_fds=[listener.fileno()]
            ) as server,
            httpx2.Client(base_url=url, timeout=150, trust_env=False) as client,
            ThreadPoolExecutor(len(users)) as pool,
        ):
            try:
                replies = [reply.raise_for_status().json() for reply in pool.map(client.get, users)]
            finally:
                server.terminate()
    assert replies == [{"output": f"{user} safe", "view": "safe", "green": True} for user in users]


def test_nested_runs_and_the_programs_own_event_loops_work_side_by_side(program):
    assert program("gevent_script.py", "other_loops") == ["inner", "own", "own"]


def test_a_model_is_reached_over_http(program):
    assert program("gevent_script.py", "over_http") == "Hello."


def test_killing_the_greenlet_stops_its_run(program):
    assert program("gevent_script.py", "timeout") is True


@pytest.mark.parametrize("scenario", ["partial_patch", "late_patch"])
def test_a_patch_that_cannot_work_is_refused_with_the_line_to_add(program, scenario):
    assert program("gevent_script.py", scenario).endswith("monkey; monkey.patch_all()")
