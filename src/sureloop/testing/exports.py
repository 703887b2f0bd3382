"""A run as JSON Lines: a header, then its events and those of the runs that it depended on."""

import base64
import heapq
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sureloop import Agent, File
from sureloop.errors import UsageError
from sureloop.events import FORMAT, Event
from sureloop.lowlevel import (
    Attachment,
    Journal,
    State,
    Store,
    StoreSpec,
    from_dict,
    load_files,
    open_store,
)
from sureloop.text import dumps

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Recording:
    """A run with its tree, and the runs of its conversation that checks may have rested on."""

    run_id: str
    runs: dict[str, State]
    files: list[File]

    def events(self) -> Iterator[Event]:
        """Those of all the runs, in the order in which they happened."""
        return heapq.merge(*(run.events for run in self.runs.values()), key=lambda event: event.at)


async def export(source: Agent[Any] | StoreSpec, run_id: str) -> str:
    """A run of an agent or a store as JSON Lines, which `replay` reads."""
    store = source.store if isinstance(source, Agent) else open_store(source)
    recording = await from_store(store, run_id)
    events = [event.to_dict() for event in recording.events()]
    files = [
        {
            "type": "File",
            "name": f.name,
            "media_type": f.media_type,
            "data": base64.b64encode(f.data).decode(),
        }
        for f in recording.files
    ]
    header = {"type": "Export", "format": FORMAT, "run_id": run_id, "events": len(events)}
    return "".join(f"{dumps(line).decode()}\n" for line in (header, *events, *files))


async def from_store(store: Store, run_id: str) -> Recording:
    root = (await Journal(store, run_id).load()).root
    started, runs = root.state.started, []
    if started.conversation:
        # While the run waited, a later one may have read untrusted text or been approved for good.
        is_later = False
        for other in await store.conversation(started.conversation, started.agent, started.user):
            if other.id == root.run_id:
                is_later = True
            elif await (journal := Journal(store, other.id)).refresh():
                if is_later and journal.state.started.at > root.state.events[-1].at:
                    break
                runs += await journal.tree()
    states = {run.run_id: run.state for run in (*runs, *await root.tree())}
    files = await load_files(store, _attachments(states))
    return Recording(run_id, states, list(files))


def _attachments(runs: dict[str, State]) -> list[Attachment]:
    events = (event for run in runs.values() for event in run.events)
    return list({f.digest: f for e in events for f in getattr(e, "files", None) or ()}.values())


def from_file(path: Path) -> Recording:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _parse((n, line) for n, line in enumerate(file, 1) if line.strip())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the export as UTF-8.") from None
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None


def _parse(numbered: Iterable[tuple[int, str]]) -> Recording:
    lines = iter(numbered)
    run_id, expected = _header(next(lines, (0, ""))[1])
    runs: dict[str, State] = {}
    files: list[File] = []
    for number, line in lines:
        try:
            data = json.loads(line)
            if data["type"] == "File":
                files.append(File(base64.b64decode(data["data"]), data["media_type"], data["name"]))
                continue
            event = from_dict(data)
            _types_of(event.__class__).validate_json(line, strict=True)
            run = runs.get(event.run_id) or runs.setdefault(event.run_id, State())
            if event.seq != len(run.events) + 1 or (event.seq == 1) != (event.type == "Started"):
                raise ValueError
            run.apply(event)
        except _MALFORMED:
            raise UsageError(
                f"has a damaged or misplaced event on line {number}. Export the run again."
            ) from None
    parents = {run.started.parent for run in runs.values() if run.started.parent}
    if sum(len(run.events) for run in runs.values()) != expected or {run_id, *parents} - set(runs):
        raise UsageError("is incomplete. Export the run again.")
    if {each.digest for each in _attachments(runs)} - {file.attachment.digest for file in files}:
        raise UsageError("lacks a file of the run. Export the run again.")
    return Recording(run_id, runs, files)


def _header(line: str) -> tuple[str, int]:
    try:
        header = json.loads(line)
    except _MALFORMED:
        header = None
    match header:
        case {"type": "Export", "format": int(version)} if version > FORMAT:
            raise UsageError(f"has format {version}, newer than {FORMAT}. Upgrade Sureloop.")
        case {"type": "Export", "run_id": str(run_id), "events": int(events)}:
            return run_id, events
    raise UsageError("is not an exported run. Make one with `sureloop export RUN`.")


_types_of: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
