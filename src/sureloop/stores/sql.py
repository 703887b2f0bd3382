"""What the SQLite and the PostgreSQL store share: every query, and what an append consists of.

SQL is written as PostgreSQL reads it. The SQLite store translates the few differences.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from sureloop.stores.base import (
    NO_CHANGES,
    CallQuery,
    CallRow,
    Changes,
    Claim,
    Position,
    Query,
    Reservation,
    Store,
    Summary,
)
from sureloop.stores.rows import SUMMARY_COLUMNS, Commit, Entry, RunRow, summary_of
from sureloop.stores.words import labels, phrases_of
from sureloop.text import is_id, loads

MANY = 2**61  # A limit and an offset of this size still fit SQL's integers together.
_DECODED_AT_ONCE = 200
# For each row that a page needs, this many of the newest are tried before the search index.
_RECENT_CALLS, _RECENT_RUNS = 100, 20

# Indexes that both databases have. A handed-over run is in none of those that find work to do.
INDEXES = """
CREATE INDEX summaries_user ON sureloop.summaries (user_id, n) WHERE user_id IS NOT NULL;
CREATE INDEX summaries_conversation ON sureloop.summaries (conversation, n)
    WHERE conversation IS NOT NULL;
CREATE INDEX summaries_sandbox ON sureloop.summaries (sandbox, n) WHERE sandbox IS NOT NULL;
CREATE INDEX summaries_status ON sureloop.summaries (status, n);
CREATE INDEX summaries_waiting ON sureloop.summaries (n) WHERE waiting > 0 AND moved_to IS NULL;
CREATE INDEX summaries_due ON sureloop.summaries (due) WHERE due IS NOT NULL AND moved_to IS NULL;
CREATE INDEX summaries_notify ON sureloop.summaries (notify)
    WHERE notify IS NOT NULL AND moved_to IS NULL;
CREATE INDEX summaries_unindexed ON sureloop.summaries (n) WHERE unindexed;
CREATE INDEX calls_at ON sureloop.calls (at, n) WHERE tool IS NOT NULL;
CREATE INDEX calls_root ON sureloop.calls (root) WHERE root <> run_id;
CREATE INDEX run_files_digest ON sureloop.run_files (digest);
CREATE INDEX reservations_held ON sureloop.reservations (key, expires) WHERE amount <> '0';
"""

# Format 1 kept summaries in `runs`. Without that table, its code can neither read nor append.
# Its eval trials are known by the names of their agent and their conversation.
UPGRADE = """
INSERT INTO sureloop.summaries (
    n, id, status, waiting, due, notify, summary, agent, user_id, conversation, parent, created,
    unindexed{seq})
SELECT n, id, status, pending, due, CASE WHEN pending > 0 THEN 0 END, summary, agent, user_id,
    conversation, parent, created, TRUE{seq} FROM sureloop.runs;
DROP TABLE sureloop.runs;
CREATE INDEX summaries_parent ON sureloop.summaries (parent) WHERE parent IS NOT NULL;
WITH RECURSIVE trials (id, sandbox) AS (
    SELECT id, conversation FROM sureloop.summaries
    WHERE substr(agent, 1, 5) = 'eval:' AND substr(conversation, 1, 5) = 'eval '
    UNION SELECT child.id, trials.sandbox
    FROM trials JOIN sureloop.summaries AS child ON child.parent = trials.id)
UPDATE sureloop.summaries AS run SET sandbox = trials.sandbox FROM trials WHERE trials.id = run.id;
DROP INDEX sureloop.summaries_parent;
ALTER TABLE sureloop.records RENAME COLUMN shelf TO collection;
"""

HAS_UNINDEXED = "SELECT EXISTS (SELECT 1 FROM sureloop.summaries WHERE unindexed)"


class Parameters(list[Any]):
    """The values of a statement that is being put together."""

    def __call__(self, value: Any) -> str:
        self.append(value)
        return f"${len(self)}"

    def each(self, values: Sequence[Any]) -> str:
        return ", ".join(map(self, values)) or "NULL"

    def tests(self, tests: dict[str, Any]) -> list[str]:
        """The conditions whose value is given, with its placeholder in place of {0}."""
        return [test.format(self(value)) for test, value in tests.items() if value is not None]


class SQLStore(Store):
    """A store in a SQL database."""

    LENGTH: str  # SQL for the number of events of a row of `summaries`.
    _SEARCHED = "n"  # The columns of `calls` that `_contains` reads, `n` among them.

    @abstractmethod
    async def select(self, sql: str, *values: Any) -> list[Any]:
        """The rows of a query."""

    async def _list(self, sql: str, *values: Any) -> list[Any]:
        """The rows of a query that may be slow, and whose best plan depends on its values."""
        return await self.select(sql, *values)

    @abstractmethod
    async def execute(self, sql: str, *values: Any) -> None:
        """Commit a statement that is safe to repeat, durably."""

    @abstractmethod
    async def commit(self, commit: Commit, claim: Claim | None = None) -> bool:
        """Do what `append` does, but perhaps without a sync."""

    @abstractmethod
    async def sync(self) -> None:
        """Return once every commit so far is on disk."""

    @abstractmethod
    async def merge(self, reservations: Sequence[tuple[Reservation, int]]) -> None:
        """Take each of another store's reservations whose version is later than the one here."""

    @abstractmethod
    async def _index(self, entries: dict[str, list[Entry]]) -> None:
        """Add the entries that these runs lack, and count the runs as indexed."""

    @abstractmethod
    def _candidates(self, bind: Parameters, phrases: list[str], labels: list[str]) -> str:
        """A condition on `calls` that uses the search index. It may let too many through."""

    @abstractmethod
    def _contains(self, bind: Parameters, phrases: list[str]) -> str:
        """The exact condition that the call `c` has all these phrases."""

    async def append(
        self,
        run_id: str,
        seq: int,
        rows: Sequence[str],
        *,
        summary: Summary | None,
        durable: bool,
        claim: Claim | None,
        changes: Changes = NO_CHANGES,
    ) -> bool:
        if rows:
            commit = Commit(run_id, seq, rows, RunRow.of(summary) if summary else None)
            entries, text = [Entry.of(call) for call in changes.calls], changes.text or ""
            if summary and seq == 1 and not text.startswith(summary.text):
                text = f"{summary.text}\n{text}"
            commit.entries = [*entries, Entry.of_text(run_id, seq, text)] if text else entries
            commit.reservations = changes.reservations
            commit.files = {file.attachment.digest: file.data for file in changes.files}
            if not await self.commit(commit, claim):
                return False
        if durable:
            await self.sync()
        return True

    async def find(self, query: Query) -> list[Summary]:
        names = (query.agent, query.user, query.status, query.conversation, query.prefix)
        if _matches_nothing(query, *names):
            return []
        phrases = phrases_of(query.text or "")
        wanted = labels(tool=query.tool, outcome=query.outcome, by=query.by)

        def runs(bind: Parameters, searching: bool) -> str:
            # With "+ 0" a planner sorts the few matches, and does not scan in order for them.
            few = searching or (query.due, query.notify, query.prefix) != (None, None, None)
            number = "n + 0" if few else "n"
            tests = _run_tests(bind, query) + bind.tests({number + " < {0}": query.before})
            if searching:
                found = self._candidates(bind, phrases, [] if phrases else wanted)
                tests.append(
                    f"id IN (SELECT CASE own WHEN 1 THEN run_id ELSE root END FROM sureloop.calls"
                    f" CROSS JOIN (SELECT 1 AS own UNION ALL SELECT 0) AS sides"
                    f" WHERE (own = 1 OR root <> run_id) AND {found})"
                )
            return f"FROM sureloop.summaries WHERE {_all(tests)} ORDER BY {number} DESC"

        def matches(bind: Parameters) -> str:
            tests = [self._contains(bind, phrases)] if phrases else []
            tests += [_all(_call_tests(bind, query))] if wanted else []
            call = "EXISTS (SELECT 1 FROM sureloop.calls AS c WHERE"
            # With the OFFSET a planner looks at each run's calls, and not at all calls at once.
            return _all(
                [
                    f"({call} run_id = r.id AND {test} LIMIT 1 OFFSET 0)"
                    f" OR {call} root = r.id AND root <> run_id AND {test} LIMIT 1 OFFSET 0))"
                    for test in tests
                ]
            )

        if phrases or wanted:
            columns = f"(SELECT summary FROM sureloop.summaries WHERE n = r.n), {_RUN_COLUMNS}"
            select = f"SELECT {columns} FROM (SELECT id, {_RUN_COLUMNS} {{}}) AS r"
            rows = await self._search(select, runs, matches, query, _RECENT_RUNS)
        else:
            bind = Parameters()
            sql = f"SELECT {SUMMARY_COLUMNS} {runs(bind, False)} {_page(query)}"
            rows = await self._list(sql, *bind)
        found: list[Summary] = []
        for start in range(0, len(rows), _DECODED_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            found += map(summary_of, rows[start : start + _DECODED_AT_ONCE])
        return found

    async def calls(self, query: CallQuery) -> list[str]:
        if _matches_nothing(query, query.agent, query.user):
            return []
        phrases = phrases_of(query.text or "")
        wanted = labels(tool=query.tool, outcome=query.outcome, by=query.by)
        wanted += labels(user=query.user, agent=query.agent, sandbox=query.sandbox)
        if not (phrases or wanted):
            wanted = labels(sandbox="")

        def calls(bind: Parameters, searching: bool) -> str:
            period = {"at >= {0}": query.since, "at < {0}": query.until}
            if searching:  # With "+ 0" a planner leaves the index of times alone.
                tests = bind.tests({f"0 + {test}": time for test, time in period.items()})
                tests.append(self._candidates(bind, phrases, wanted))
                return f"FROM sureloop.calls WHERE {_all(tests)} ORDER BY at + 0 DESC, n DESC"
            tests = ["tool IS NOT NULL", *bind.tests(period)]
            return f"FROM sureloop.calls WHERE {_all(tests)} ORDER BY at DESC, n DESC"

        def matches(bind: Parameters) -> str:
            tests = _call_tests(bind, query) + bind.tests(
                {
                    "{0} IN (agent, root_agent)": query.agent,
                    "user_id = {0}": query.user,
                    "coalesce(sandbox, '') = {0}": query.sandbox or "",
                }
            )
            tests += [self._contains(bind, phrases)] if phrases else []
            return _all(["tool IS NOT NULL", *tests])

        select = (
            "SELECT (SELECT data FROM sureloop.calls WHERE n = c.n) FROM"
            f" (SELECT {self._SEARCHED if phrases else 'n'},"
            " agent, root_agent, user_id, sandbox, tool, outcome, deciders {}) AS c"
        )
        recent = _RECENT_CALLS * (1 if phrases else 4)  # Checking text takes longer.
        return [row[0] for row in await self._search(select, calls, matches, query, recent)]

    async def _search(
        self,
        select: str,
        source: Callable[[Parameters, bool], str],
        matches: Callable[[Parameters], str],
        query: Query | CallQuery,
        recent_per_row: int,
    ) -> list[Any]:
        """A page of the rows of `source` that pass `matches`.

        What is common fills a page from the newest rows. What is rare is quick to find in the
        search index. A planner cannot tell which it has before it, so they are tried in turn.
        """

        async def page(searching: bool, among: int) -> list[Any]:
            bind = Parameters()
            rows = select.format(f"{source(bind, searching)} LIMIT {among:d}")
            return await self._list(f"{rows} WHERE {matches(bind)} {_page(query)}", *bind)

        recent = min(max((query.limit or 0) + query.offset, 50) * recent_per_row, MANY)
        if query.limit is not None and len(rows := await page(False, recent)) == query.limit:
            return rows
        bind = Parameters()
        more = await self._list(f"SELECT 1 {source(bind, False)} LIMIT 1 OFFSET {recent:d}", *bind)
        return rows if query.limit is not None and not more else await page(bool(more), MANY)

    async def conversation(
        self, name: str, agent: str, user: str | None, start: str | None = None
    ) -> list[Position]:
        mine = "conversation = $1 AND agent = $2 AND coalesce(user_id, '') = $3"
        rows = await self.select(
            f"SELECT id, CASE WHEN status <> 'running' THEN {self.LENGTH} END"
            f" FROM sureloop.summaries WHERE {mine} AND n >= coalesce("
            f" (SELECT n FROM sureloop.summaries WHERE id = $4 AND {mine}), 0) ORDER BY n",
            *(name, agent, user or "", start),
        )
        return [Position(*row) for row in rows]

    async def calls_with(
        self, keys: Sequence[str], limit: int | None = None, but_run: str = ""
    ) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        keys, limit = list(dict.fromkeys(keys)), MANY if limit is None else limit
        for start in range(0, len(keys), 100):  # SQLite limits the parts of a UNION.
            some = keys[start : start + 100]
            for key, data in await self.select(_latest_calls(len(some)), limit, but_run, *some):
                found.setdefault(key, []).append(data or "")
        return found

    async def index(self, calls: dict[str, Sequence[CallRow]]) -> None:
        entries = {}
        for run_id, rows in calls.items():
            sql = "SELECT sandbox FROM sureloop.summaries WHERE id = $1"
            for (sandbox,) in await self.select(sql, run_id):
                # Only the store knows which runs of format 1 were trials.
                found = [Entry.of(row)._replace(sandbox=sandbox) for row in reversed(rows)]
                # In format 1, the request is the "text" of the first event.
                requests = [loads(row).get("text") for row in await self.read(run_id, 0, 1)]
                entries[run_id] = found + [Entry.of_text(run_id, 1, text) for text in requests]
        await self._index(entries)
        self.has_unindexed = bool((await self.select(HAS_UNINDEXED))[0][0])

    async def file(self, digest: str) -> bytes | None:
        sql = "SELECT data FROM sureloop.files WHERE digest = $1"
        rows = await self.select(sql, digest) if is_id(digest) else []
        return rows[0][0] if rows else None

    async def put(self, collection: str, key: str, value: str) -> None:
        replace = "ON CONFLICT (collection, key) DO UPDATE SET value = excluded.value"
        insert = f"INSERT INTO sureloop.records VALUES ($1, $2, $3) {replace}"
        await self.execute(insert, collection, key, value)

    async def records(self, collection: str | None = None) -> list[tuple[str, str, str]]:
        if collection and not collection.isprintable():
            return []
        bind = Parameters()
        where = _all(bind.tests({"collection = {0}": collection}))
        sql = f"SELECT * FROM sureloop.records WHERE {where} ORDER BY collection, key"
        return [tuple(row) for row in await self.select(sql, *bind)]


_RUN_COLUMNS = SUMMARY_COLUMNS.removeprefix("summary, ")


@cache
def _latest_calls(keys: int) -> str:
    latest = (
        "SELECT * FROM (SELECT key,"
        " (SELECT data FROM sureloop.calls WHERE n = call AND run_id <> $2)"
        " FROM sureloop.call_keys WHERE key = ${} ORDER BY position DESC LIMIT $1) AS found"
    )
    return " UNION ALL ".join(latest.format(n + 3) for n in range(keys))


def _matches_nothing(query: Query | CallQuery, *names: str | None) -> bool:
    """Whether a filter holds what no row does. A database may refuse such a value."""
    names += (query.tool, query.outcome, query.by, query.sandbox)
    only_punctuation = bool(query.text and query.text.strip() and not phrases_of(query.text))
    return only_punctuation or not all(name is None or is_id(name) for name in names)


def _run_tests(bind: Parameters, query: Query) -> list[str]:
    tests = bind.tests(
        {
            "agent = {0}": query.agent,
            "user_id = {0}": query.user,
            "status = {0}": query.status,
            "conversation = {0}": query.conversation,
            "id >= {0}": query.prefix,
            "id < {0}": query.prefix and query.prefix + "\U0010ffff",
            "created >= {0}": query.since,
            "created < {0}": query.until,
            "due <= {0} AND moved_to IS NULL": query.due,
            "notify <= {0} AND moved_to IS NULL": query.notify,
            "sandbox = {0}": query.sandbox,
        }
    )
    flags = {
        "waiting > 0 AND moved_to IS NULL": query.pending,
        "parent IS NULL": query.top_level,
        "unindexed": query.unindexed,
        "sandbox IS NULL": query.sandbox is None and not query.any_sandbox,
    }
    return tests + [test for test, wanted in flags.items() if wanted]


def _call_tests(bind: Parameters, query: Query | CallQuery) -> list[str]:
    by = query.by and f"\n{query.by}\n"
    return bind.tests(
        {"tool = {0}": query.tool, "outcome = {0}": query.outcome, "strpos(deciders, {0}) > 0": by}
    )


def _all(tests: list[str]) -> str:
    return " AND ".join(tests) or "TRUE"


def _page(query: Query | CallQuery) -> str:
    limit = MANY if query.limit is None else min(query.limit, MANY)
    return f"LIMIT {limit:d} OFFSET {min(query.offset, MANY):d}"
