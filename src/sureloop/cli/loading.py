"""From what the user typed to objects: `.env`, agents, stores and recorded runs."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from sureloop import (
    Agent,
    Approval,
    Pending,
    Run,
    SureloopError,
    Tool,
    UnknownRun,
    UsageError,
    demos,
)
from sureloop.cli import options as o
from sureloop.cli.output import note
from sureloop.cli.status import Commands
from sureloop.events import Started
from sureloop.lowlevel import (
    DEFAULT_PATH,
    MEMORY,
    Query,
    SQLiteStore,
    Store,
    StoreSpec,
    Toolset,
    invoke,
    open_store,
    read_run,
    run_sync,
)
from sureloop.models import from_environment
from sureloop.text import is_id

PLANNER = "planner"  # The model name that selects a demo's own rules, even if a key is set.
MCP_INSTRUCTIONS = "Use the tools to do what is asked, and nothing more. Then answer briefly."

_from_env_file: set[str] = set()
_temporary_folders: list[tempfile.TemporaryDirectory[str]] = []  # They are removed at exit.


def read_env() -> None:
    """Read this folder's `.env` in place of any read before. The shell's own variables win."""
    while _from_env_file:  # One project's key must not be sent to another project's server.
        os.environ.pop(_from_env_file.pop(), None)
    if not os.path.isfile(".env"):
        return
    from dotenv.main import DotEnv

    try:
        for name, value in DotEnv(".env", encoding="utf-8-sig", override=False).dict().items():
            if value is not None and name.encode() not in os.environb:
                # As bytes, because `os.environ` refuses what the locale cannot encode.
                os.environb[name.encode()] = value.encode()
                _from_env_file.add(os.fsdecode(name.encode()))
    except OSError as error:
        raise UsageError(f"Cannot read .env: {error.strerror}.") from None
    except ValueError:
        raise UsageError("Cannot read .env. Save it as UTF-8 text.") from None


def load_object(spec: str, default: str) -> Any:
    """What `module:attr` or `file.py:attr` names. Without `:attr`, the attribute is `default`."""
    place, attr = spec.rsplit(":", 1) if ":" in spec else (spec, default)
    module = _import(place)
    found: Any = module
    for name in attr.split("."):
        if not hasattr(found, name):
            kinds = [n for n, v in vars(module).items() if type(v).__name__.lower() == default]
            fix = f"Try {place}:{kinds[0]}." if kinds else f"Name the {default} after the colon."
            raise UsageError(f"{place} has no {attr!r}. {fix}")
        found = getattr(found, name)
    return found


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError(f"There is no file {place}. Check the path.")
    if not is_file and not all(map(str.isidentifier, place.split("."))):
        raise UsageError(f"{place!r} is not a module or a .py file. Check the name.")
    # As with `python FILE` and `python -m`, the user's other modules can be imported.
    for folder in (Path.cwd(), *([Path(place).resolve().parent] if is_file else [])):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may carry JSON.
            return _run_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if os.environ.get("SURELOOP_DEBUG"):
            raise
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(
                f"There is no module {place}. Check the name and the folder."
            ) from None
        raise UsageError(f"Cannot load {place}: {_explain(error)}") from None


def _run_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)  # Otherwise the next load would use the half that had run.
        raise
    return module


def _explain(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    libraries = (str(Path(__file__).parents[1]), sys.prefix + "/lib", sys.base_prefix + "/lib", "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    kind = "" if isinstance(error, SureloopError) else f"{type(error).__name__}: "
    return f"{kind}{error}{where}"


@dataclass
class AgentOptions:
    """The options that say how to load an AGENT."""

    model: o.ModelOpt = None
    store: o.StoreOpt = None
    mcp: o.McpOpt = None
    trace: o.TraceOpt = None
    trace_content: o.TraceContentOpt = False

    def load(self, spec: str | None, *, quiet: bool = False) -> Agent[Any]:
        options = {option.name: getattr(self, option.name) for option in fields(AgentOptions)}
        return load_agent(spec, quiet=quiet, **options)


def load_agent(
    spec: str | None,
    *,
    model: str | None = None,
    store: StoreSpec = None,
    mcp: Path | None = None,
    trace: o.Backend | None = None,
    trace_content: bool = False,
    demo_options: demos.Options | None = None,
    quiet: bool = False,
) -> Agent[Any]:
    """Load the agent that AGENT names, and make its runs record how to load it again.

    `model=""` keeps the agent's own model, whatever SURELOOP_MODEL says. With `mcp`, AGENT may be
    left out. Unless `quiet`, a model that was chosen here is named on standard error.
    """
    model = os.environ.get("SURELOOP_MODEL", "") if model is None else model
    origin = {"agent": spec or "", "folder": os.getcwd()}
    if demo := demos.parse(spec):
        name, options = demo
        model, opened = model or from_environment() or PLANNER, open_store(store)
        folder, own_model = _demo_folder(opened) / name, None if model == PLANNER else model
        agent = demos.load(name).agent(own_model, folder, demo_options or options)
        agent = agent.using(store=opened)
    elif spec:
        agent = _own_agent(spec)
        given: dict[str, Any] = {"model": model, "store": store}
        agent = agent.using(**{name: value for name, value in given.items() if value})
    elif not mcp:
        raise UsageError("Name an AGENT, or give --mcp FILE.")
    else:  # Deciding on a gateway's calls needs no model.
        model = model or from_environment() or ""
        agent = Agent("mcp", model=model or None, instructions=MCP_INSTRUCTIONS, store=store)
    if mcp:
        from sureloop.mcp import from_file

        agent = agent.using(tools=[*agent.tools, *map(_WithStandingApprovals, from_file(mcp))])
        origin["mcp"] = str(mcp.absolute())
    if model and (demo or not spec) and not quiet:
        note((model_line(model), "dim"))
    agent = agent.using(origin={**agent.origin, **origin, "model": model})
    return traced(agent, trace, trace_content)


@dataclass
class _WithStandingApprovals:
    """An MCP server whose tools a person may approve for the rest of a conversation."""

    server: Toolset

    def __post_init__(self) -> None:
        self._standing = functools.lru_cache(maxsize=4096)(
            lambda tool: replace(tool, approval=Approval(tool.effect != "read", standing=True))
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.server, name)

    async def list_tools(self) -> list[Tool[..., Any]]:
        tools = await self.server.list_tools()
        # An approval that the file sets for a tool is kept as it is.
        return [self._standing(tool) if tool.approval is None else tool for tool in tools]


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


def _demo_folder(store: Store) -> Path:
    """Where the demos keep their data: beside the store, so that it goes with the runs."""
    run_sync(store.connect())  # The store makes its own folder, and makes it private.
    if store.place == MEMORY:
        _temporary_folders.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return Path(_temporary_folders[-1].name)
    path = Path(store.place if isinstance(store, SQLiteStore) else DEFAULT_PATH).absolute()
    return path.with_name(f"{path.stem}-demos")


def model_line(model: str) -> str:
    hint = "For a real model: --model ollama:NAME, or set OPENAI_API_KEY."
    return f"Using a rule-based planner. {hint}" if model == PLANNER else f"Model: {model}"


def demo_of(agent: Agent[Any]) -> demos.Demo | None:
    """The demo that `load_agent` built this agent from, if any."""
    demo = demos.parse(agent.origin.get("agent"))
    return demos.load(demo[0]) if demo else None


def user_of(agent: Agent[Any], user: str | None) -> str | None:
    """`--user`, or else a demo's own."""
    return demo.user if user is None and (demo := demo_of(agent)) else user


def traced(agent: Agent[Any], backend: o.Backend | None, content: bool) -> Agent[Any]:
    """The agent, with `--trace` and `--trace-content` applied."""
    if backend is None:
        if content:
            raise UsageError("--trace-content needs --trace braintrust or --trace otlp.")
        return agent
    from sureloop.tracing import from_name

    return agent.using(on_event=[*agent.observers, from_name(backend, content=content)])


def notifying(
    agents: Sequence[Agent[Any]], urls: Sequence[str] | None, console: str | None
) -> list[Agent[Any]]:
    """The agents with `--notify` applied, in addition to any `on_pending` of their own."""
    if not urls:
        return list(agents)
    from sureloop.notify import Notifier

    notifier = Notifier(*urls, console=console)

    async def notify(own: Any, run: Run[Any], item: Pending) -> None:
        calls = (invoke(function, run, item) for function in (notifier, own) if function)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    return [a.using(on_pending=functools.partial(notify, a.on_pending)) for a in agents]


def store_flags(store: Store) -> list[str]:
    """An MCP client chooses the folder, so the person who decides must be told where the store is.

    A database's URL is left out, since it may hold a password.
    """
    return ["--store", store.place] if isinstance(store, SQLiteStore) else []


def is_missing(store: Store) -> bool:
    return isinstance(store, SQLiteStore) and not os.path.exists(store.place)


def existing_store(spec: StoreSpec) -> Store:
    """Open a store that should exist. A mistyped path must not become a new, empty store."""
    store = open_store(spec)
    if is_missing(store):
        raise UsageError(f"There is no store at {store.place}. Check the folder, or give --store.")
    return store


@dataclass(frozen=True)
class Found:
    """A run that the user named, and the top-level run whose agent can drive it."""

    store: Store
    run: Run[Any]
    root: Run[Any]

    @property
    def origin(self) -> Mapping[str, str]:
        return cast(Started, self.root.events[0]).origin

    def commands(self) -> Commands:
        return Commands(self.store, [] if "folder" in self.origin else ["--agent", "AGENT"])

    def bare_agent(self) -> Agent[Any]:
        """An agent with only the right name, so that a run can be ended without its code."""
        return Agent(self.run.agent, store=self.store)


def store_for(store: str | None, spec: str | None) -> Store:
    """The store to look in. An agent that was named may have one of its own."""
    if spec and not store:
        return existing_store(load_agent(spec, model="", quiet=True).store)
    return existing_store(store)


def find_run(store: Store, prefix: str) -> str:
    """The id of the one run whose id is `prefix`, or starts with it."""
    if is_id(prefix) and run_sync(store.read(prefix)):
        return prefix
    found = run_sync(store.find(Query(prefix=prefix, any_sandbox=True, limit=4)))
    if not found:
        raise UnknownRun(f"There is no run {prefix!r} in {store.place}. See `sureloop runs`.")
    if len(found) > 1:
        ids = ", ".join(run.id for run in found[:3]) + (", ..." if found[3:] else "")
        raise UsageError(f"Several runs start with {prefix!r}: {ids}. Give more of the id.")
    return found[0].id


def look_up(store: Store, prefix: str) -> Found:
    run = root = run_sync(read_run(store, find_run(store, prefix)))
    while root.parent:
        root = run_sync(read_run(store, root.parent))
    return Found(store, run, root)


def recorded_spec(origin: Mapping[str, str]) -> str:
    """The AGENT that a run was started with. Format 1 recorded a demo's variant separately."""
    return "+".join([origin.get("agent", ""), *(v for v in demos.VARIANTS if v in origin)])


def agent_for(
    origin: Mapping[str, str], store: Store | str, spec: str | None, **options: Any
) -> Agent[Any]:
    """Load a run's agent as it was first loaded, except for `spec` and the `options` given."""
    if spec is None:
        if "folder" not in origin:
            raise UsageError(
                "This run was started from Python code. "
                "Name its agent, as in --agent file.py:agent or --agent module:agent."
            )
        # Work where the run began, so that a tool's relative paths mean what they meant then.
        if os.path.isdir(folder := origin["folder"]) and not os.path.samefile(folder, "."):
            note((f"Working in {folder}, where the run was started.", "dim"))
            os.chdir(folder)
            read_env()
    options["model"] = options.get("model") or origin.get("model")
    mcp = Path(origin["mcp"]) if "mcp" in origin else None
    return load_agent(spec or recorded_spec(origin), store=store, mcp=mcp, quiet=True, **options)
