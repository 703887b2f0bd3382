"""The agent and the store that a command works with."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sureloop import Agent, demos
from sureloop.cli import options as o
from sureloop.cli.loading import load_object
from sureloop.cli.output import note
from sureloop.demos import Demo, Options
from sureloop.errors import UsageError
from sureloop.lowlevel import (
    DEFAULT_PATH,
    MEMORY,
    SQLiteStore,
    Store,
    StoreSpec,
    open_store,
    run_sync,
)
from sureloop.models import from_environment

PLANNER = "planner"  # As a model's name: a demo's own rules, whatever keys are set.
MCP_INSTRUCTIONS = "Use the tools to do what is asked, and nothing more. Then answer briefly."
ORIGIN_KEYS = ("agent", "folder", "model", "mcp", "faults", "writes")  # What `load_agent` records.

_scratch: list[tempfile.TemporaryDirectory[str]] = []  # Removed at exit.


@dataclass
class Setup:
    """The options that say how to load an AGENT."""

    model: o.ModelOpt = None
    store: o.StoreOpt = None
    mcp: o.McpOpt = None
    trace: o.TraceOpt = None
    trace_content: o.TraceContentOpt = False
    faults: o.FaultsOpt = False
    writes: o.WritesOpt = False

    def load(self, spec: str | None, issues: Path | None = None, quiet: bool = False) -> Agent[Any]:
        return load_agent(
            spec,
            model=self.model,
            store=self.store,
            mcp=self.mcp,
            trace=self.trace,
            trace_content=self.trace_content,
            options=Options(issues=issues, faults=self.faults, writes=self.writes),
            quiet=quiet,
        )


def load_agent(
    spec: str | None,
    *,
    model: str | None = None,
    store: StoreSpec = None,
    mcp: Path | None = None,
    trace: o.Backend | None = None,
    trace_content: bool = False,
    options: Options = Options(),  # noqa: B008
    quiet: bool = False,
) -> Agent[Any]:
    """The agent that AGENT names. Its runs record how to load it again.

    `model=""` is the agent's own, whatever SURELOOP_MODEL says.
    With `mcp`, AGENT may be left out. Unless `quiet`, a line on standard error names a model that
    was chosen here. Nothing goes to standard output.
    """
    model = os.environ.get("SURELOOP_MODEL", "") if model is None else model
    origin = {"agent": spec or "", "folder": os.getcwd()}
    demo = demos.load(spec) if spec and spec in demos.NAMES else None
    for flag in ("issues", "faults", "writes"):
        if getattr(options, flag) and not (demo and flag in demo.accepts):
            raise UsageError(f"{spec or '--mcp'} has no use for --{flag}. Leave it out.")
    if spec and demo:
        model = model or from_environment() or PLANNER
        opened = open_store(store)
        agent = demo.agent(None if model == PLANNER else model, _data(opened) / spec, options)
        agent = agent.using(store=opened)
        origin |= {flag: "yes" for flag in ("faults", "writes") if getattr(options, flag)}
    elif spec:
        agent = _own_agent(spec)
        agent = agent.using(**{k: v for k, v in {"model": model, "store": store}.items() if v})
    elif not mcp:
        raise UsageError("Name an AGENT, or give --mcp FILE.")
    elif model := model or from_environment() or "":
        agent = Agent("mcp", model=model, instructions=MCP_INSTRUCTIONS, store=store)
    else:
        raise UsageError("--mcp needs a real model. Set OPENAI_API_KEY, or pass --model.")
    if mcp:
        from sureloop.mcp import from_file

        agent = agent.using(tools=[*agent.tools, *from_file(mcp)])
        origin["mcp"] = str(mcp.absolute())
    if model and (demo or not spec) and not quiet:
        note((model_line(model), "dim"))
    agent = agent.using(origin={**agent.origin, **origin, "model": model})
    return traced(agent, trace, trace_content)


def _own_agent(spec: str) -> Agent[Any]:
    if spec.isidentifier() and not (os.path.exists(spec) or os.path.exists(f"{spec}.py")):
        raise UsageError(
            f"There is no agent {spec!r}. Give module:attr, file.py:attr, "
            f"or a demo: {', '.join(demos.NAMES)}."
        )
    agent = load_object(spec, "agent")
    if not isinstance(agent, Agent):
        raise UsageError(f"{spec} is a {type(agent).__name__}. Name an Agent after the colon.")
    return agent


def _data(store: Store) -> Path:
    """Where the demos keep their data: beside the store, so that it goes with the runs."""
    run_sync(store.connect())  # The store makes its own folder, and makes it private.
    if store.place == MEMORY:
        _scratch.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return Path(_scratch[-1].name)
    path = Path(store.place if isinstance(store, SQLiteStore) else DEFAULT_PATH).absolute()
    return path.with_name(f"{path.stem}-demos")


def model_line(model: str) -> str:
    if model == PLANNER:
        return (
            "Using a rule-based planner. "
            "For a real model: --model ollama:NAME, or set OPENAI_API_KEY."
        )
    return f"Model: {model}"


def demo_of(agent: Agent[Any]) -> Demo | None:
    """The demo that `load_agent` built this agent from, if any."""
    name = agent.origin.get("agent", "")
    return demos.load(name) if name in demos.NAMES else None


def user_of(agent: Agent[Any], user: str | None) -> str | None:
    """`--user`, or else a demo's own."""
    return demo.user if user is None and (demo := demo_of(agent)) else user


def traced(agent: Agent[Any], backend: o.Backend | None, content: bool) -> Agent[Any]:
    """The agent with `--trace` and `--trace-content` applied."""
    if backend is None:
        if content:
            raise UsageError("--trace-content needs --trace braintrust or --trace otlp.")
        return agent
    from sureloop.tracing import from_name

    return agent.using(on_event=[*agent.observers, from_name(backend, content=content)])


def is_missing(store: Store) -> bool:
    return isinstance(store, SQLiteStore) and not os.path.exists(store.place)


def existing_store(spec: StoreSpec) -> Store:
    """Open a store to look into. A mistyped path must not become a new, empty store."""
    store = open_store(spec)
    if is_missing(store):
        raise UsageError(f"There is no store at {store.place}. Check the folder, or give --store.")
    return store
