"""Where journals are kept."""

import os
import re
import threading
from weakref import WeakValueDictionary

from sureloop.arguments import check_types
from sureloop.errors import UsageError
from sureloop.stores.base import (
    LISTED_PENDING,
    NO_CHANGES,
    CallQuery,
    CallRow,
    Changes,
    Claim,
    OverLimit,
    Position,
    Query,
    Reservation,
    Reserved,
    Store,
    Summary,
    claim_key,
    deleted_key,
    lost_claim,
)
from sureloop.stores.sqlite import DEFAULT_PATH, MEMORY, SQLiteStore

__all__ = [
    "DEFAULT_PATH",
    "LISTED_PENDING",
    "MEMORY",
    "NO_CHANGES",
    "CallQuery",
    "CallRow",
    "Changes",
    "Claim",
    "OverLimit",
    "Position",
    "Query",
    "Reservation",
    "Reserved",
    "Store",
    "StoreSpec",
    "Summary",
    "claim_key",
    "deleted_key",
    "lost_claim",
    "open_store",
]

StoreSpec = str | os.PathLike[str] | Store | None

# One object for each place: a process must hold a SQLite store's locks through one descriptor.
_stores: WeakValueDictionary[str, Store] = WeakValueDictionary()
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def open_store(spec: StoreSpec = None) -> Store:
    """The store at a SQLite path or a `postgresql://` URL. It connects on first use."""
    if isinstance(spec, Store):
        return spec
    check_types(store=(spec, str | os.PathLike | None))
    place = os.fsdecode(spec or os.environ.get("SURELOOP_STORE") or DEFAULT_PATH)
    if place == MEMORY:
        return SQLiteStore(MEMORY)
    kind: type[Store] = SQLiteStore
    if place.startswith(("postgresql://", "postgres://")):
        from sureloop.stores.postgres import PostgresStore

        kind = PostgresStore
    elif re.search(r"://|(^|\s)(host|dbname|password)=|\0", place):  # It may hold a password.
        raise UsageError("That is no store. Give a file's path or a postgresql:// URL.")
    else:
        place = os.path.realpath(os.path.expanduser(place))
    with _lock:
        store = _stores[place] = _stores.get(place) or kind(place)
    return store
