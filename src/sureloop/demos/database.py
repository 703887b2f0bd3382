"""SQLite plumbing for the demos' services."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sureloop import UsageError


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction on a connection of its own, so any thread or process may call it."""
    with closing(sqlite3.connect(path, timeout=20, isolation_level=None)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield db


def set_up(
    path: Path, tables: dict[str, str], fill: Callable[[sqlite3.Connection], None], *, fresh: bool
) -> None:
    """Create and fill the tables in one transaction. Unless `fresh`, keep what is there."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with transaction(path, write=True) as db:
            if fresh or not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for name, statement in tables.items():
                    db.execute(f"DROP TABLE IF EXISTS {name}")
                    db.execute(statement)
                fill(db)
    except (OSError, sqlite3.DatabaseError) as error:
        raise UsageError(
            f"Cannot keep the demo's data in {path}: {error}. Remove it, or use another folder."
        ) from None
