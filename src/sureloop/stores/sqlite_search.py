"""The search index of a SQLite store: for each term, the numbers of the calls that have it.

A commit only puts a call's number in a queue. Calls are indexed later in batches, and a search
reads the few that are still queued. The index only narrows a search, which then checks each call.

SQLite's own full-text index is not used, because it keeps deleted words until it is rebuilt whole.
Here calls are grouped into segments, so removing a call means reading one segment. A row holds a
checksum of a term, and one bit for each of a block of calls.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from sqlite3 import Connection
from zlib import crc32

from sureloop.stores.rows import ENTRY_COLUMNS, Entry
from sureloop.stores.sql import Parameters
from sureloop.stores.words import words_of
from sureloop.text import dumps

BATCH_CALLS, BATCH_CHARS = 256, 250_000
_BLOCK = 63  # Calls, one for each bit of a positive integer.
_SEGMENT = 32 * _BLOCK
_MOST_TERMS = 6  # Of one search. More would narrow it little.

TABLES = """
CREATE TABLE search_queue (call INTEGER PRIMARY KEY);
CREATE TABLE search_terms (
    segment INTEGER, term INTEGER, block INTEGER, bits INTEGER NOT NULL,
    PRIMARY KEY (segment, term, block)) WITHOUT ROWID;
"""


def enqueue(db: Connection, call: int) -> bool:
    """False if the call is in the queue already."""
    return db.execute("INSERT OR IGNORE INTO search_queue VALUES (?)", [call]).rowcount > 0


def _terms(words: str) -> set[str]:
    """Single characters and numbers are too common to narrow a search, so pairs stand in."""
    each = words.split()
    return {*each, *[f"{a} {b}" for a, b in pairwise(each) if len(a) == 1 or b.isdigit()]}


def index_batch(db: Connection) -> bool:
    """Index some of the queued calls. True if there may be more."""
    blocks: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    number = calls = chars = 0
    queued = f"SELECT n, {ENTRY_COLUMNS} FROM search_queue CROSS JOIN calls ON n = call"
    for number, *columns in db.execute(f"{queued} ORDER BY call"):
        entry, bits, bit = Entry(*columns), blocks[number // _BLOCK], 1 << number % _BLOCK
        for term in (*_terms(words_of(entry.data)), *entry.labels()):
            bits[term] |= bit
        calls, chars = calls + 1, chars + len(entry.data)
        if calls == BATCH_CALLS or chars >= BATCH_CHARS:
            break
    for block, bits in blocks.items():
        checksums: dict[int, int] = defaultdict(int)
        for term, mask in bits.items():
            checksums[crc32(term.encode())] |= mask
        db.execute(
            "INSERT INTO search_terms SELECT ?, key, ?, value FROM json_each(?) WHERE TRUE"
            " ON CONFLICT (segment, term, block) DO UPDATE SET bits = bits | excluded.bits",
            (block * _BLOCK // _SEGMENT, block, dumps(checksums).decode()),
        )
    db.execute("DELETE FROM search_queue WHERE call <= ?", [number])
    return calls == BATCH_CALLS or chars >= BATCH_CHARS


def remove(db: Connection, calls: Iterable[int]) -> None:
    masks: dict[int, int] = defaultdict(int)
    for call in calls:
        masks[call // _BLOCK] |= 1 << call % _BLOCK
        db.execute("DELETE FROM search_queue WHERE call = ?", [call])
    for block, mask in masks.items():
        values = (block * _BLOCK // _SEGMENT, block, mask)
        rows = "WHERE segment = ?1 AND block = ?2 AND"
        db.execute(f"DELETE FROM search_terms {rows} bits & ~?3 = 0", values)
        db.execute(f"UPDATE search_terms SET bits = bits & ~?3 {rows} bits & ?3", values)


def _checksums(phrases: list[str], labels: list[str]) -> list[int]:
    """The terms to look up. Longer ones tend to be rarer, so they come first."""
    words = {term for phrase in phrases for term in _terms(phrase)}
    terms = sorted(words, key=lambda term: (term.isalpha(), -len(term), term)) + labels
    return [crc32(term.encode()) for term in terms[:_MOST_TERMS]]


def candidates(bind: Parameters, phrases: list[str], labels: list[str]) -> str:
    first, *others = map(bind, _checksums(phrases, labels))
    bits = "".join(
        f" & (SELECT bits FROM search_terms WHERE (segment, term, block) = (s, {term}, t.block))"
        for term in others
    )
    # The LIMIT keeps SQLite from merging the subquery, and so working `bits` out for each bit.
    return f"""n IN (
        WITH RECURSIVE
            segments (s) AS (
                SELECT max(segment) FROM search_terms
                UNION ALL SELECT s - 1 FROM segments WHERE s > 0),
            eight (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM eight WHERE i < 7)
        SELECT block * {_BLOCK} + byte.i * 8 + bit.i FROM (
            SELECT block, bits {bits} AS found FROM segments CROSS JOIN search_terms AS t
            WHERE segment = s AND term = {first} LIMIT -1 OFFSET 0)
        CROSS JOIN eight AS byte CROSS JOIN eight AS bit
        WHERE found AND found >> byte.i * 8 & 255 AND found >> byte.i * 8 + bit.i & 1
        UNION ALL SELECT call FROM search_queue)"""


def contains(bind: Parameters, phrases: list[str]) -> str:
    indexed = " AND ".join(
        f"(SELECT bits >> c.n % {_BLOCK} & 1 FROM search_terms"
        f" WHERE (segment, term, block) = (c.n / {_SEGMENT}, {bind(term)}, c.n / {_BLOCK}))"
        for term in _checksums(phrases, [])
    )
    exact = f"has_phrases((SELECT data FROM calls WHERE n = c.n), {bind('|'.join(phrases))})"
    return f"CASE WHEN c.n IN search_queue OR {indexed} THEN {exact} END"


def has_phrases(data: str, phrases: str) -> bool:
    words = words_of(data)
    return all(phrase in words for phrase in phrases.split("|"))
