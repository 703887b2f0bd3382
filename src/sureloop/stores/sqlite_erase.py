"""Removing the copies of deleted rows that SQLite leaves in a store's files.

`secure_delete` overwrites a row where it lies. Older copies remain in the log, and in the unused
middle of pages that the row has been moved out of. SQLite clears those only by rewriting the whole
database, so they are overwritten here. See "B-tree Pages" in https://sqlite.org/fileformat.html.
"""

import os
import sqlite3
import struct
from collections.abc import Iterator

from sureloop.stores.sqlite_file import Database, transaction

# The size of a b-tree page's header, by its first byte. Any other page starts with a page number,
# whose first byte is 0 or 1 in a file of up to `_MOST_PAGES`.
_HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}
_MOST_PAGES = 2 << 24
_CELLS_AND_CONTENT = struct.Struct(">3xHH")
_PAGES_AT_ONCE = 64


def _busy() -> sqlite3.Error:
    error = sqlite3.OperationalError()
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error


def _empty_log(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise _busy()


def _leftovers(file: int, size: int, first: int, count: int) -> Iterator[tuple[int, int]]:
    """Where the unused middle of each of these pages starts and ends, if it is not blank."""
    data, blank = os.pread(file, count * size, first * size), memoryview(bytes(size))
    for page in range(0, len(data) - size + 1, size):
        if header := _HEADER_SIZES.get(data[page]):
            cells, content = _CELLS_AND_CONTENT.unpack_from(data, page)
            start = header + 2 * cells
            if start < content <= size and not data.startswith(blank[start:content], page + start):
                yield first * size + page + start, first * size + page + content


def find_pages(db: sqlite3.Connection, database: Database) -> list[int]:
    """Empty the log, and list the pages with leftovers. The search holds up no writer."""
    _empty_log(db)
    size, count = db.execute("SELECT * FROM pragma_page_size, pragma_page_count").fetchone()
    if not database.file or count >= _MOST_PAGES:
        return []
    return [
        start // size
        for first in range(1, count, _PAGES_AT_ONCE)
        for start, _ in _leftovers(database.file.fileno(), size, first, _PAGES_AT_ONCE)
    ]


def clear_pages(db: sqlite3.Connection, database: Database, pages: list[int]) -> None:
    assert database.file
    file = database.file.fileno()
    _empty_log(db)
    with transaction(db):  # With the write lock and an empty log, nobody else writes to the file.
        if database.has_log():
            raise _busy()
        size, version = db.execute("SELECT * FROM pragma_page_size, pragma_user_version").fetchone()
        for page in pages:
            for start, end in _leftovers(file, size, page, 1):
                os.pwrite(file, bytes(end - start), start)
        db.execute(f"PRAGMA user_version = {version}")  # A commit empties others' page caches.
    os.fsync(file)
