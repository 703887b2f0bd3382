"""An issue tracker in SQLite, with full-text search. Nothing here knows of agents."""

import json
import re
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from sureloop.demos.database import set_up, transaction
from sureloop.demos.triage.export import State, read_issues
from sureloop.text import shorten

SAMPLE = Path(__file__).with_name("sample.json")
# A tracker may be huge and an issue endless, and a model's context is neither.
MAX_HITS, MAX_COMMENTS, MAX_COUNTS = 5, 5, 20
MAX_TITLE, MAX_BODY, MAX_COMMENT = 300, 1500, 500

TABLES = {
    "issues": "CREATE TABLE issues (number INTEGER PRIMARY KEY, title, state, body, comments)",
    "labels": "CREATE TABLE labels (number, name, PRIMARY KEY (number, name)) WITHOUT ROWID",
    "words": "CREATE VIRTUAL TABLE words"
    " USING fts5(title, labels, text, content='', tokenize='porter unicode61')",
}
# Apart from the others, so that loading issues keeps what was posted.
SUMMARIES = "CREATE TABLE IF NOT EXISTS summaries (id INTEGER PRIMARY KEY, key UNIQUE, text)"
# Each of these takes the words, then the state. bm25 weighs titles, labels and text.
BY_INDEX = (
    "FROM words JOIN issues ON number = words.rowid"
    " WHERE words MATCH ? AND state = coalesce(?, state)",
    "bm25(words, 5, 3, 1)",
)
BY_TITLE = (
    "FROM issues WHERE NOT EXISTS (SELECT 1 FROM json_each(?) WHERE title NOT LIKE value)"
    " AND state = coalesce(?, state)",
    "number DESC",
)


class Hit(BaseModel):
    number: int
    title: str
    state: State


class Hits(BaseModel):
    total: int
    best: list[Hit]


class Comment(BaseModel):
    author: str
    body: str


class Issue(Hit):
    labels: list[str]
    body: str
    comment_count: int
    latest_comments: list[Comment]


class Counts(BaseModel):
    issues: int
    counts: dict[str, int]  # The commonest first.
    values_left_out: int


@dataclass(frozen=True)
class Tracker:
    database: Path

    @classmethod
    def create(cls, folder: Path, issues: Path | None = None, *, fresh: bool = True) -> Self:
        """Load a `gh` export, or the sample. Without `issues` or `fresh`, keep what is there."""
        tracker = cls(folder.absolute() / "tracker.db")

        def fill(db: sqlite3.Connection) -> None:
            for issue in read_issues(issues or SAMPLE):
                number, title, body = issue.number, issue.title, issue.body or ""
                labels = {label.name for label in issue.labels}
                comments = [(c.author.login if c.author else "", c.body) for c in issue.comments]
                row = (number, title, issue.state, body, json.dumps(comments))
                db.execute("INSERT INTO issues VALUES (?, ?, ?, ?, ?)", row)
                db.executemany("INSERT INTO labels VALUES (?, ?)", [(number, n) for n in labels])
                text = "\n".join([body, *(comment for _, comment in comments)])
                db.execute(
                    "INSERT INTO words (rowid, title, labels, text) VALUES (?, ?, ?, ?)",
                    (number, title, " ".join(labels), text),
                )

        set_up(tracker.database, TABLES, fill, fresh=fresh or issues is not None)
        with transaction(tracker.database, write=True) as db:
            db.execute(SUMMARIES)
            if fresh:
                db.execute("DELETE FROM summaries")
        return tracker

    def search(self, query: str, state: State | None = None) -> Hits:
        """Issues that hold every word of `query`, best first. No word is taken as an operator."""
        return self._hits(BY_INDEX, " ".join(f'"{word}"' for word in words(query)), state)

    def scan_titles(self, query: str, state: State | None = None) -> Hits:
        """A poorer search that needs no index: titles alone, newest first."""
        return self._hits(BY_TITLE, json.dumps([f"%{word}%" for word in words(query)]), state)

    def issue(self, number: int) -> Issue | None:
        with transaction(self.database) as db:
            row = db.execute("SELECT * FROM issues WHERE number = ?", (number,)).fetchone()
            labels = db.execute("SELECT name FROM labels WHERE number = ?", (number,)).fetchall()
        if row is None:
            return None
        comments = json.loads(row["comments"])
        return Issue(
            **_hit(row).model_dump(),
            labels=[name for (name,) in labels],
            body=shorten(row["body"], MAX_BODY),
            comment_count=len(comments),
            latest_comments=[
                Comment(author=author, body=shorten(body, MAX_COMMENT))
                for author, body in comments[-MAX_COMMENTS:]
            ],
        )

    def count(self, by: Literal["label", "state"], state: State | None = None) -> Counts:
        value, source = {
            "label": ("name", "issues JOIN labels USING (number)"),
            "state": ("state", "issues"),
        }[by]
        where = "WHERE state = coalesce(?, state)"
        with transaction(self.database) as db:
            (total,) = db.execute(f"SELECT count(*) FROM issues {where}", (state,)).fetchone()
            rows = db.execute(
                f"SELECT {value}, count(*) FROM {source} {where} GROUP BY 1 ORDER BY 2 DESC, 1",
                (state,),
            ).fetchall()
        left_out = max(0, len(rows) - MAX_COUNTS)
        return Counts(issues=total, counts=dict(rows[:MAX_COUNTS]), values_left_out=left_out)

    def post(self, text: str, *, key: str) -> int:
        """Post a summary, once for each key, and give its number."""
        with transaction(self.database, write=True) as db:
            db.execute("INSERT OR IGNORE INTO summaries (key, text) VALUES (?, ?)", (key, text))
            return int(db.execute("SELECT id FROM summaries WHERE key = ?", (key,)).fetchone()[0])

    def summaries(self) -> dict[int, str]:
        with transaction(self.database) as db:
            return dict(db.execute("SELECT id, text FROM summaries").fetchall())

    def _hits(self, method: tuple[str, str], terms: str, state: State | None) -> Hits:
        source, order = method
        with transaction(self.database) as db:
            (total,) = db.execute(f"SELECT count(*) {source}", (terms, state)).fetchone()
            rows = db.execute(
                f"SELECT number, issues.title, state {source} ORDER BY {order} LIMIT {MAX_HITS}",
                (terms, state),
            )
            return Hits(total=total, best=[_hit(row) for row in rows])


def words(query: str) -> list[str]:
    if found := re.findall(r"[^\W_]+", query):
        return found
    raise ValueError("give at least one word to search for")


def _hit(row: sqlite3.Row) -> Hit:
    return Hit(number=row["number"], title=shorten(row["title"], MAX_TITLE), state=row["state"])
