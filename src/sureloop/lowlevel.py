"""The parts of the core that the command, the console and other integrations are built on.

These names may change in any release. Applications need none of them.
"""

from sureloop.agent import new_run_id
from sureloop.calls import CallState
from sureloop.concurrency import background_loop, invoke, run_sync, spawn, sync_twin
from sureloop.conversations import other_runs
from sureloop.journal import Journal, read_run
from sureloop.limits import MAX_ID_CHARS, MAX_TEXT_CHARS
from sureloop.observers import Observer
from sureloop.recovery import resume_all
from sureloop.report import keywords, report_lines
from sureloop.rows import decode, from_dict
from sureloop.state import State
from sureloop.stores import Claim, Query, Store, StoreSpec, Summary, open_store
from sureloop.stores.copy import copy
from sureloop.stores.sqlite import DEFAULT_PATH, MEMORY, SQLiteStore
from sureloop.tools import Toolset
from sureloop.tools.parsing import Invalid, parse, parse_arguments
from sureloop.values import values_of

__all__ = [
    "DEFAULT_PATH",
    "MAX_ID_CHARS",
    "MAX_TEXT_CHARS",
    "MEMORY",
    "CallState",
    "Claim",
    "Invalid",
    "Journal",
    "Observer",
    "Query",
    "SQLiteStore",
    "State",
    "Store",
    "StoreSpec",
    "Summary",
    "Toolset",
    "background_loop",
    "copy",
    "decode",
    "from_dict",
    "invoke",
    "keywords",
    "new_run_id",
    "open_store",
    "other_runs",
    "parse",
    "parse_arguments",
    "read_run",
    "report_lines",
    "resume_all",
    "run_sync",
    "spawn",
    "sync_twin",
    "values_of",
]
