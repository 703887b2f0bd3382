"""The tables of a SQLite store, and the changes to them. Each runs inside a transaction."""

import decimal
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from sqlite3 import Connection

from sureloop.events import FORMAT
from sureloop.stores import sql, sqlite_search
from sureloop.stores.base import OverLimit, Reservation, Reserved
from sureloop.stores.rows import ENTRY_COLUMNS, Commit, Custody, Entry, RunRow, handed_over
from sureloop.text import dumps, loads

_EXACT = decimal.Context(prec=decimal.MAX_PREC)

# An event's id is its run's number and then its position, so events need no index.
_SINCE_FORMAT_1 = """
CREATE TABLE events (id INTEGER PRIMARY KEY, data TEXT NOT NULL);
CREATE TABLE records (
    collection TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (collection, key));
"""
# Long values come last in a row, so that reading the other columns never follows them.
_TABLES = """
CREATE TABLE store (id TEXT NOT NULL);
CREATE TABLE summaries (
    n INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, user_id TEXT,
    conversation TEXT, parent TEXT, created REAL NOT NULL, sandbox TEXT,
    moves INTEGER NOT NULL DEFAULT 0, moved_to TEXT, moved_place TEXT,
    unindexed INTEGER NOT NULL DEFAULT FALSE, status TEXT NOT NULL, waiting INTEGER NOT NULL,
    due REAL, notify REAL, summary TEXT NOT NULL);
CREATE TABLE calls (
    n INTEGER PRIMARY KEY, run_id TEXT NOT NULL, id TEXT NOT NULL, root TEXT NOT NULL,
    at REAL NOT NULL, agent TEXT, root_agent TEXT, user_id TEXT, sandbox TEXT, tool TEXT,
    outcome TEXT, deciders TEXT NOT NULL, keys TEXT NOT NULL, positions TEXT NOT NULL,
    data TEXT NOT NULL, UNIQUE (run_id, id));
CREATE TABLE call_keys (
    key TEXT, position INTEGER, call INTEGER NOT NULL, PRIMARY KEY (key, position)) WITHOUT ROWID;
CREATE TABLE reservations (
    key TEXT, holder TEXT, amount TEXT NOT NULL, at REAL NOT NULL, expires REAL NOT NULL,
    version INTEGER NOT NULL, PRIMARY KEY (key, holder)) WITHOUT ROWID;
CREATE TABLE totals (key TEXT PRIMARY KEY, total TEXT NOT NULL, at REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE files (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE run_files (run_id TEXT, digest TEXT, PRIMARY KEY (run_id, digest)) WITHOUT ROWID;
"""
LENGTH = """(
    SELECT events.id - (n << 32) FROM events WHERE events.id BETWEEN n << 32 AND ((n + 1) << 32) - 1
    ORDER BY events.id DESC LIMIT 1)"""
_POSITION = f"SELECT n, {LENGTH}, moves, moved_place FROM summaries WHERE id = ?"
_NEW_RUN = f"INSERT INTO summaries (id, {', '.join(RunRow._fields)}) VALUES (?{', ?' * 11})"
_UPDATE_RUN = (
    "UPDATE summaries SET status = ?, waiting = ?, due = ?, notify = ?, summary = ? WHERE n = ?"
)
_SET_CUSTODY = f"UPDATE summaries SET ({', '.join(Custody._fields)}) = (?, ?, ?, ?) WHERE n = ?"
_LATER_TIME = "SELECT max(coalesce((SELECT at FROM totals WHERE key = ?1), ?2), ?2)"
_NEW_CALL = f"INSERT INTO calls (n, positions, {ENTRY_COLUMNS}) VALUES (?, ?{', ?' * 13})"


@lru_cache(256)
def translate(statement: str) -> str:
    """SQLite's spelling of shared SQL."""
    return statement.replace("sureloop.", "").replace("$", "?").replace("strpos(", "instr(")


def create(db: Connection, version: int) -> None:
    """Make the tables of an empty store, whose version is 0, or upgrade those of format 1."""
    older = sql.UPGRADE.format(seq="") if version else _SINCE_FORMAT_1
    for statement in (_TABLES + sqlite_search.TABLES + older + sql.INDEXES).split(";"):
        db.execute(translate(statement))
    db.execute("INSERT INTO store VALUES (?)", [secrets.token_hex(16)])
    db.execute(f"PRAGMA user_version = {FORMAT}")


def append(db: Connection, commit: Commit) -> list[Entry] | None:
    """The entries that give search more to index, or None if another writer got in first."""
    run_id, run, custody = commit.run_id, commit.run, commit.custody
    number, length, moves, moved = db.execute(_POSITION, [run_id]).fetchone() or (0, 0, 0, None)
    if run and run.parent and not number:  # Or the child could start in both stores.
        moved = (db.execute(_POSITION, [run.parent]).fetchone() or [None])[-1]
    if moved and not custody and (commit.seq > 1 or not number):
        raise handed_over(run_id, moved)
    if commit.seq != length + 1 or (custody and custody.moves < moves):
        return None
    if run and number:
        db.execute(_UPDATE_RUN, (*run[:5], number))
    elif run:
        number = db.execute(_NEW_RUN, (run_id, *run)).lastrowid
    if custody:
        db.execute(_SET_CUSTODY, (*custody, number))
    events = enumerate(commit.events, (number << 32) + commit.seq)
    db.executemany("INSERT INTO events VALUES (?, ?)", events)
    queued = [entry for entry in commit.entries if _put_call(db, entry)]
    for reservation in commit.reservations:
        reserve(db, reservation)
    for digest, data in commit.files.items():
        db.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", (digest, data))
        db.execute("INSERT OR IGNORE INTO run_files VALUES (?, ?)", (run_id, digest))
    return queued


def _put_call(db: Connection, entry: Entry, *, older: bool = False) -> bool:
    """Add or replace a call, and say whether that gives search a new call or result to index.

    An `older` one replaces none, and comes last under its keys.
    """
    find = "SELECT n, at, keys, positions FROM calls WHERE run_id = ? AND id = ?"
    if row := db.execute(find, entry[:2]).fetchone():
        if older:
            return False
        number, at, keys, positions = row
        if keys != entry.keys:
            positions = _set_keys(db, number, loads(positions), entry.keys.split())
        db.execute(
            "UPDATE calls SET (tool, outcome, deciders, keys, positions, data) = (?, ?, ?, ?, ?, ?)"
            " WHERE n = ?",
            (entry.tool, entry.outcome, entry.deciders, entry.keys, positions, entry.data, number),
        )
        if at != entry.at:  # Setting a column rewrites its index, even if the value is the same.
            db.execute("UPDATE calls SET at = ? WHERE n = ?", (entry.at, number))
    else:
        (number,) = db.execute("SELECT coalesce(max(n), 0) + 1 FROM calls").fetchone()
        positions = _set_keys(db, number, {}, entry.keys.split(), older=older)
        db.execute(_NEW_CALL, (number, positions, *entry))
    return sqlite_search.enqueue(db, number) or entry.outcome is not None


def _set_keys(
    db: Connection, call: int, had: dict[str, int], keys: Sequence[str], *, older: bool = False
) -> str:
    """Change a call's keys. The result says where it stands under each, for the next change."""
    for key in had.keys() - keys:
        db.execute("DELETE FROM call_keys WHERE key = ? AND position = ?", (key, had.pop(key)))
    end = "coalesce(min(position), 0) - 1" if older else "coalesce(max(position), 0) + 1"
    for key in keys:
        if key not in had:
            (had[key],) = db.execute(f"SELECT {end} FROM call_keys WHERE key = ?", [key]).fetchone()
            db.execute("INSERT INTO call_keys VALUES (?, ?, ?)", (key, had[key], call))
    return dumps(had).decode()


def index(db: Connection, entries: Mapping[str, Sequence[Entry]]) -> None:
    for run_id, rows in entries.items():
        if db.execute("UPDATE summaries SET unindexed = FALSE WHERE id = ?", [run_id]).rowcount:
            for entry in rows:
                _put_call(db, entry, older=True)


def delete(db: Connection, run_ids: Iterable[str], reservations: Iterable[Reservation]) -> None:
    calls = []
    for run_id in run_ids:
        for (number,) in db.execute("SELECT n FROM summaries WHERE id = ?", [run_id]).fetchall():
            bounds = (number << 32, (number + 1) << 32)
            db.execute("DELETE FROM events WHERE id > ? AND id < ?", bounds)
        own = db.execute("SELECT n, positions FROM calls WHERE run_id = ?", [run_id]).fetchall()
        for number, positions in own:
            _set_keys(db, number, loads(positions), ())
            calls.append(number)
        db.execute(
            "DELETE FROM files WHERE digest IN (SELECT digest FROM run_files WHERE run_id = ?1)"
            " AND NOT EXISTS ("
            "  SELECT 1 FROM run_files WHERE digest = files.digest AND run_id <> ?1)",
            [run_id],
        )
        db.execute("DELETE FROM run_files WHERE run_id = ?", [run_id])
        db.execute("DELETE FROM calls WHERE run_id = ?", [run_id])
        db.execute("DELETE FROM summaries WHERE id = ?", [run_id])
    sqlite_search.remove(db, calls)
    for reservation in reservations:
        reserve(db, reservation)


# `totals` has the sum of what was held of each key at one time. The sum at another time differs
# only by the reservations that expire between the two, so the others are never read.
def _total(db: Connection, key: str, now: float) -> Decimal:
    row = db.execute("SELECT total, at FROM totals WHERE key = ?", [key]).fetchone()
    if not row:
        return Decimal(0)
    total, change = Decimal(row[0]), _EXACT.subtract if now > row[1] else _EXACT.add
    for (amount,) in db.execute(
        "SELECT amount FROM reservations INDEXED BY reservations_held"
        " WHERE key = ? AND amount <> '0' AND expires > ? AND expires <= ?",
        (key, *sorted([row[1], now])),
    ):
        total = change(total, Decimal(amount))
    return total


def _held(db: Connection, key: str, holder: str, now: float) -> tuple[Decimal, int]:
    """What one holder holds, and how often that has been set."""
    find = "SELECT amount, expires, version FROM reservations WHERE key = ? AND holder = ?"
    amount, expires, version = db.execute(find, (key, holder)).fetchone() or (0, 0, 0)
    return Decimal(amount if expires > now else 0), version


def expire(db: Connection, key: str, now: float) -> None:
    """Bring a key's total up to the time `now`."""
    total = str(_total(db, key, now))
    db.execute("UPDATE totals SET total = ?, at = ? WHERE key = ?", (total, now, key))


def reserved(db: Connection, key: str, now: float, but: str) -> Reserved:
    other = db.execute(
        "SELECT at, holder FROM reservations INDEXED BY reservations_held"
        " WHERE key = ? AND amount <> '0' AND expires > ? AND holder <> ? LIMIT 1",
        (key, now, but),
    ).fetchone()
    if not other:
        return Reserved(Decimal(0), None, None)
    return Reserved(_EXACT.subtract(_total(db, key, now), _held(db, key, but, now)[0]), *other)


def reserve(db: Connection, new: Reservation, copied_version: int | None = None) -> None:
    """A freed reservation keeps its row, so that a copy of an older version cannot revive it."""
    now = new.at
    if new.limit is None:  # Then any time will do, and going back would mean reading more.
        (now,) = db.execute(_LATER_TIME, (new.key, now)).fetchone()
    held, version = _held(db, new.key, new.holder, now)
    if copied_version and copied_version <= version:
        return
    expires = math.inf if new.expires is None else new.expires
    total = _EXACT.subtract(_total(db, new.key, now), held)
    total = _EXACT.add(total, new.amount if expires > now else 0)
    if new.limit is not None and total > new.limit:
        raise OverLimit
    if not (new.amount or version or copied_version):  # There is nothing to free.
        return
    row = (str(new.amount or 0), new.at, expires, copied_version or version + 1)
    db.execute("REPLACE INTO reservations VALUES (?, ?, ?, ?, ?, ?)", (new.key, new.holder, *row))
    db.execute("REPLACE INTO totals VALUES (?, ?, ?)", (new.key, str(total), now))


def merge(db: Connection, reservations: Iterable[tuple[Reservation, int]]) -> None:
    for reservation, version in reservations:
        reserve(db, reservation, version)
