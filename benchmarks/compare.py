"""Sureloop beside its peers: each in a fresh process, in turn, against one stand-in server."""

import argparse
import contextlib
import json
import os
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = HERE.parent / ".venv-peers/bin/python"
CONTENDERS = {
    "sureloop": "Sureloop",
    "raw_aiohttp": "Raw aiohttp loop (the floor)",
    "raw_sqlite": "Raw loop + SQLite (the durable floor)",
    "bare_loop": "Bare OpenAI SDK loop",
    "agno": "Agno",
    "openai_agents": "OpenAI Agents SDK",
    "pydantic_ai": "Pydantic AI",
    "langgraph": "LangGraph",
    "pydantic_ai_dbos": "Pydantic AI + DBOS",
    "langgraph_sqlite": "LangGraph + SQLite",
}
BARE_LOOPS = {"raw_aiohttp", "raw_sqlite", "bare_loop"}
JOBS = {
    "writes": {"steps": 9, "runs": 30, "writes": True},
    "long_writes": {"steps": 101, "result_bytes": 2000, "writes": True},
    "short": {"steps": 8, "runs": 60},
    "long": {"steps": 200, "result_bytes": 2000},
    "crowd": {"steps": 8, "at_once": 500, "delay": 200},
    "start": {"steps": 2, "warm": False},
}
COLUMNS = {
    ("writes", "cpu_ms"): "8 approved writes, CPU ms a step",
    ("long_writes", "cpu_ms"): "100 approved writes, CPU ms a step",
    ("short", "cpu_ms"): "8 steps, CPU ms a step",
    ("long", "cpu_ms"): "200 steps, CPU ms a step",
    ("long", "stored_mb"): "200 steps, MB stored",
    ("crowd", "wall_s"): "500 at once, s",
    ("crowd", "memory_mb"): "500 at once, MB of memory",
    ("start", "start_s"): "Start to first answer, s",
    ("start", "memory_mb"): "One run, MB of memory",
}
# No key, proxy or tracing setting reaches a contender, and whatever could phone home is off.
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


@contextlib.contextmanager
def serving():
    """The stand-in server's URL."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 20_000), most))
    command = [sys.executable, HERE / "server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def stored_mb(folder):
    stored = 0
    for path in Path(folder).rglob("*.db"):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        stored += path.stat().st_size
    return stored / 1e6


def sample(name, url, job):
    python = sys.executable if name in ("sureloop", "raw_aiohttp", "raw_sqlite") else PEERS_PYTHON
    command = [python, HERE / "contenders.py", name, url, json.dumps(job)]
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{name} failed on {job}:\n{done.stderr[-2000:]}")
        figures = json.loads(done.stdout.splitlines()[-1])
        stored = stored_mb(folder)
    return figures | {"stored_mb": stored, "start_s": figures["answered"] - began}


def table(medians):
    columns = [column for column in COLUMNS if column in medians["sureloop"]]
    rows = [["", *map(COLUMNS.get, columns)], ["---"] + ["---:"] * len(columns)]
    for name, figures in medians.items():
        row = [CONTENDERS[name]]
        for column in columns:
            value, ours = figures.get(column, 0), medians["sureloop"][column]
            ratio = "" if name == "sureloop" else f" ({value / ours:.1f}x)"
            row.append(f"{value:.3g}{ratio}" if value else "")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(medians):
    """Each library's CPU for a step of a run of approved writes, as bars."""
    column = "writes", "cpu_ms"
    values = {CONTENDERS[name]: medians[name][column] for name in medians if name not in BARE_LOOPS}
    height, scale = 50 + 28 * len(values), 400 / max(values.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 {height}" width="660" '
        'font-family="sans-serif" font-size="14" fill="#1f2933">',
        f'<rect width="660" height="{height}" rx="8" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">CPU for each step, with 8 approved writes</text>',
    ]
    for row, (name, value) in enumerate(sorted(values.items(), key=lambda item: item[1])):
        y, width = 42 + 28 * row, value * scale
        colour = "#0b7a63" if name == "Sureloop" else "#9aa5b1"
        parts += [
            f'<text x="170" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="180" y="{y}" width="{width:.0f}" height="20" rx="3" fill="{colour}"/>',
            f'<text x="{186 + width:.0f}" y="{y + 15}">{value:.2f} ms</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--chart", type=Path, help="write an SVG chart of the writes job here")
    options = parser.parse_args()
    names = list(dict.fromkeys(["sureloop", *options.peers]))
    samples = {name: {} for name in names}
    with serving() as url:
        for job in options.jobs:
            for _ in range(options.rounds):
                for name in names:
                    figures = sample(name, url, JOBS[job])
                    shown = {column: figures[column[1]] for column in COLUMNS if column[0] == job}
                    for column, value in shown.items():
                        samples[name].setdefault(column, []).append(value)
                    print(job, name, *(f"{v:.3g}" for v in shown.values()), file=sys.stderr)
    medians = {
        name: {column: statistics.median(values) for column, values in columns.items()}
        for name, columns in samples.items()
    }
    print(table(medians))
    if options.chart:
        options.chart.write_text(chart(medians))


if __name__ == "__main__":
    main()
