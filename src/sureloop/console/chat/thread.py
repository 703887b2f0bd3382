"""One person's chat thread with one agent, and what they may record in it."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

from sureloop import File, clock
from sureloop.console import access
from sureloop.console.access import Person
from sureloop.console.chat import transcript
from sureloop.console.chat.driver import ChatDriver
from sureloop.console.chat.transcript import Question, QuestionId, Step, Words
from sureloop.console.service import Service, run_id_for
from sureloop.errors import DecisionError
from sureloop.events import Decided, Decision, Steered
from sureloop.lowlevel import Journal, Query, State, has_approved, run_cache
from sureloop.text import digest

# A server cannot tell Stop from a reload, since both close the stream. So both stop the run, and
# it goes on if the page is back this soon.
RELOAD_SECONDS = 5


@dataclass(frozen=True)
class Message:
    """The user's last message, which may be new or sent again."""

    id: str
    text: str
    files: Sequence[File]


@dataclass(frozen=True)
class Choice:
    question: QuestionId
    decision: Decision | None  # None if the person dismissed the question.
    text: str = ""  # The reason or the answer.


@dataclass(frozen=True)
class Place:
    """Where a response begins."""

    driver: ChatDriver
    since: int  # The position of the last event that the browser has seen.
    words: Words  # The message that is being answered.
    replay: bool = False  # The browser's copy of the thread may be out of date.


class Thread:
    def __init__(
        self, request: Request, service: Service, person: Person, agent: str, thread_id: str
    ) -> None:
        if agent not in service.with_models:
            names = ", ".join(service.with_models) or "none"
            raise HTTPException(404, f"There is no such agent to chat with. There are: {names}.")
        self.base, self.person, self.agent = access.base(request), person, service.agents[agent]
        self.background = service.background
        # The service is to check rights and record. Driving is left to a ChatDriver.
        self._service = replace(service, background=copy.copy(service.background))
        self._service.background.drives = False
        # The person is part of the id, so nobody can reach or take another's thread.
        self._conversation = run_id_for(person, digest("chat", agent, thread_id))
        self._last_read: Journal | None = None

    # Reading.

    async def journal(self, run_id: str) -> Journal:
        """Each decision is a request, so only the events since the last request are read."""
        known = self._last_read
        if not (known and known.run_id == run_id):
            known = self._last_read = await run_cache.take(self._service.store, run_id, ())
        journal = await self._service.journal(self.person, run_id, known)
        if journal.parent or journal.state.started.conversation != self._conversation:
            raise HTTPException(404, "That id is from another chat. Reload this one.")
        return journal

    async def _run_ids(self, limit: int | None = None) -> list[str]:
        query = Query(conversation=self._conversation, user=self.person.id, limit=limit)
        return [run.id for run in reversed(await self._service.find(self.person, query))]

    async def latest(self) -> Journal | None:
        ids = await self._run_ids(limit=1)
        return await self.journal(ids[0]) if ids else None

    async def history(self, cut: State | None = None, until: int = 0) -> list[Words | Step]:
        """Every message, but of the run `cut` only those up to the event at `until`."""
        found = []
        for run_id in await self._run_ids():
            if cut and cut.started.run_id == run_id:
                found += transcript.messages(cut, until)
            else:
                state = (await self.journal(run_id)).state
                found += transcript.messages(state, len(state.events))
        return found

    async def questions(self, journal: Journal) -> list[Question]:
        state, questions = journal.state, []
        if state.status == "waiting":
            run = await journal.snapshot()
            for item in run.pending:
                is_open = not (item.expired or has_approved(self.person.id, item))
                asks = is_open and item.kind in ("approval", "handoff")
                if asks and not await self._service.refusal_of_item(self.person, run, item):
                    questions.append(Question.about(state, item))
        return questions

    # Acting.

    async def come_back(self, *, go_on: bool = False) -> Place | None:
        """Follow the latest run again. With `go_on`, also resume it if it stopped or failed."""
        journal = await self.latest()
        return self._rejoin(journal.state, go_on) if journal else None

    def _rejoin(self, state: State, go_on: bool) -> Place:
        driver, halted = self._driver(state.started.run_id), None if state.ended else state.halted
        reloaded = halted and state.interrupted and clock.now() - halted.at < RELOAD_SECONDS
        if state.status == "running" or reloaded or (halted and go_on):
            with driver.after():
                pass
        words = transcript.user_messages(state)[-1]
        return Place(driver, words.seq, words, replay=True)

    async def say(self, message: Message, *, retry: bool = False) -> Place:
        """Start a run, or add to the one that is open. A repeated message does neither."""
        run_id, latest = self._run_id_for(message), await self.latest()
        if earlier := await self._recorded(message, latest, retry):
            return self._rejoin(earlier.state, go_on=retry)
        if latest and latest.state.status in ("running", "waiting") and not message.files:
            with suppress(DecisionError):  # It has just ended.
                return await self._add_to(latest, message.text)
        text = message.text if message.text.strip() else ", ".join(f.name for f in message.files)
        await self._service.check_admitted(self.person, self.agent, text)
        driver = self._driver(run_id)
        with driver.after():
            await self.agent.run(
                text,
                files=message.files,
                run_id=run_id,
                conversation=self._conversation,
                user=self.person.id,
                metadata=self.person.metadata,
                drive=False,
            )
        return Place(driver, 1, transcript.user_messages((await self.journal(run_id)).state)[0])

    def _run_id_for(self, message: Message) -> str:
        return run_id_for(self.person, digest("chat", self._conversation, message.id))

    async def _recorded(
        self, message: Message, latest: Journal | None, retry: bool = False
    ) -> Journal | None:
        """The run that has this message already, if one does."""
        ours = transcript.MESSAGE_ID.fullmatch(message.id)
        run_id, seq = (ours[1], int(ours[2])) if ours else (self._run_id_for(message), 1)
        if ours or await Journal(self.agent.store, run_id).refresh():
            journal = await self.journal(run_id)
            said = {words.seq: words.text for words in transcript.user_messages(journal.state)}
            if message.text.strip() and said.get(seq) != message.text:
                raise HTTPException(409, "A message cannot be edited once sent. Send a new one.")
            return journal
        # Words that were added to a run are recorded without the browser's id for them.
        if latest and not message.files:
            state = latest.state
            unread = state.unread if state.status == "running" else []
            if _last_words(state.events if retry else unread) == message.text:
                return latest
        return None

    async def _add_to(self, journal: Journal, text: str) -> Place:
        """The words answer the hand-off that the person was asked, or else steer the run."""
        asked = [q.id for q in await self.questions(journal) if q.item.kind == "handoff"]
        if asked:
            place = await self.decide([Choice(asked[0], "answered", text)])
            words = replace(place.words, id=f"{place.words.id}-{place.since}")
            return replace(place, words=words)
        driver = self._driver(journal.run_id)
        with driver.after():
            await self._service.steer(self.person, journal.run_id, text)
        await journal.refresh()
        words = transcript.user_messages(journal.state)[-1]
        return Place(driver, words.seq, words)

    async def decide(self, choices: Sequence[Choice], then: Message | None = None) -> Place:
        """Record decisions on one run, and perhaps words that came with them."""
        journal = await self.journal(choices[0].question.run_id)
        ended = journal.state.ended is not None
        if then and await self._recorded(then, journal, retry=ended):
            then = None
        steers = then and not (ended or then.files)
        open_items = {item.id: item for item in journal.state.pending if not item.expired}
        driver = self._driver(journal.run_id)
        with driver.after():
            for choice in choices:
                question, decision = choice.question, choice.decision
                item = open_items.get(question.item)
                if decision is None and item and item.kind == "approval":
                    decision = "rejected"
                if decision:
                    value = None if decision == "approved" else choice.text
                    ids, seen = [question.item], [question.version]
                    await self._service.decide(
                        self.person, journal.run_id, ids, decision, value, seen
                    )
            if then and steers:
                await self._service.steer(self.person, journal.run_id, then.text)
        if then and not steers:
            return replace(await self.say(then), replay=True)
        since = max(choice.question.seq for choice in choices)
        return Place(driver, since, transcript.user_messages(journal.state)[-1])

    def _driver(self, run_id: str) -> ChatDriver:
        return ChatDriver(self.background, self.agent, run_id)


def _last_words(events: Sequence[Any]) -> str | None:
    for event in reversed(events):
        if isinstance(event, Steered):
            return event.text
        if isinstance(event, Decided) and event.decision == "answered":
            return str(event.value)
    return None
