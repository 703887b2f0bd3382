"""The parts of the core that the command, the console and other integrations are built on.

These names may change in any release. Applications need none of them.
"""

from sureloop.agent import new_run_id, prune_runs
from sureloop.arguments import check_types, unix_time
from sureloop.concurrency import background_loop, invoke, run_sync, spawn, sync_twin
from sureloop.files import Attachment, media_type_of
from sureloop.gate.checks import review_of, verdict
from sureloop.gate.decisions import Choice, check_approver, check_choice
from sureloop.journal.call import CallState, are_independent, has_approved
from sureloop.journal.format import decode, encode, from_dict
from sureloop.journal.index import call_row, event_reservations, ref_key, summarize
from sureloop.journal.journal import Journal, read_run
from sureloop.journal.observers import Observer
from sureloop.journal.report import keywords, report_lines
from sureloop.journal.state import State
from sureloop.journal.storage import backup, find_calls, index_old_runs
from sureloop.limits import MAX_FILE_BYTES, MAX_ID_CHARS, MAX_TEXT_CHARS
from sureloop.models.hosted import Hosted
from sureloop.models.planner import as_reply
from sureloop.models.providers import PROVIDERS
from sureloop.models.strings import PROTOCOLS
from sureloop.runtime import cache as run_cache
from sureloop.runtime.deciding import refusal
from sureloop.runtime.driver import Driver
from sureloop.runtime.driving import cancel_means_stop
from sureloop.runtime.exchanges import exchange_of, load_files
from sureloop.runtime.history import History, messages_of
from sureloop.runtime.recovery import recover_runs, wake
from sureloop.runtime.replies import configuration_now, judgement
from sureloop.stores import (
    CallQuery,
    Changes,
    Claim,
    Query,
    Store,
    StoreSpec,
    Summary,
    deleted_key,
    open_store,
)
from sureloop.stores.copy import copy
from sureloop.stores.sqlite import DEFAULT_PATH, MEMORY, SQLiteStore
from sureloop.tools import Toolset
from sureloop.tools.parsing import Invalid, parse, parse_arguments
from sureloop.values import values_of

__all__ = [
    "DEFAULT_PATH",
    "MAX_FILE_BYTES",
    "MAX_ID_CHARS",
    "MAX_TEXT_CHARS",
    "MEMORY",
    "PROTOCOLS",
    "PROVIDERS",
    "Attachment",
    "CallQuery",
    "CallState",
    "Changes",
    "Choice",
    "Claim",
    "Driver",
    "History",
    "Hosted",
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
    "are_independent",
    "as_reply",
    "background_loop",
    "backup",
    "call_row",
    "cancel_means_stop",
    "check_approver",
    "check_choice",
    "check_types",
    "configuration_now",
    "copy",
    "decode",
    "deleted_key",
    "encode",
    "event_reservations",
    "exchange_of",
    "find_calls",
    "from_dict",
    "has_approved",
    "index_old_runs",
    "invoke",
    "judgement",
    "keywords",
    "load_files",
    "media_type_of",
    "messages_of",
    "new_run_id",
    "open_store",
    "parse",
    "parse_arguments",
    "prune_runs",
    "read_run",
    "recover_runs",
    "ref_key",
    "refusal",
    "report_lines",
    "review_of",
    "run_cache",
    "run_sync",
    "spawn",
    "summarize",
    "sync_twin",
    "unix_time",
    "values_of",
    "verdict",
    "wake",
]
