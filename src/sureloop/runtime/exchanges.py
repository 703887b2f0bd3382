"""A run's events as the messages that a model is sent."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from sureloop.errors import StoreError
from sureloop.events import Steered
from sureloop.files import Attachment, File
from sureloop.journal.call import CallState
from sureloop.journal.state import State, Turn
from sureloop.limits import MAX_SHOWN_CHARS
from sureloop.messages import Message, Reply, Result, Results, UserMessage
from sureloop.stores import Store
from sureloop.text import as_text, shorten_middle

IMAGE_BYTES = 5000  # An image, or a page of a PDF, costs about as many tokens as this much text.
PDF_PAGE_BYTES = 50_000
_SOURCES = {
    "fallback": "The tool failed, so this comes from its fallback: ",
    "settle": "A person confirmed that this took effect. ",
    "answer": "The tool did nothing, and a person answered: ",
}


@dataclass(eq=False, slots=True)
class Exchange:
    """Messages that stay or go together, so that no call is parted from its result."""

    messages: tuple[Message, ...]
    correction: UserMessage | None = None  # Of these messages, the one that the runtime wrote.
    size: int = field(init=False)  # In bytes of text.
    _blanked: "Exchange | None" = None

    def __post_init__(self) -> None:
        self.size = sum(map(_size_of, self.messages))

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(r for m in self.messages if isinstance(m, Results) for r in m.results)

    @property
    def user_texts(self) -> list[str]:
        said = (m for m in self.messages if isinstance(m, UserMessage) and m is not self.correction)
        return [message.text for message in said]

    @property
    def file_bytes(self) -> int:
        files = [f for m in self.messages if isinstance(m, UserMessage) for f in m.files]
        files += [file for result in self.results for file in result.files]
        return sum(len(file.data) for file in files)

    @property
    def blanked(self) -> "Exchange":
        self._blanked = self._blanked or self.capped(0)  # Kept, so that it is encoded once.
        return self._blanked

    def capped(self, cap: int) -> "Exchange":
        """With at most `cap` characters of each result, or with 0, only its outcome."""

        def cut(result: Result) -> Result:
            text = (
                shorten_middle(result.text, cap) if cap else f"[{result.outcome}; since left out]"
            )
            text, files = min(result.text, text, key=len), result.files if cap else ()
            return replace(result, text=text, files=files)

        results = tuple(map(cut, self.results))
        if results == self.results:
            return self
        return Exchange(
            tuple(Results(results) if isinstance(m, Results) else m for m in self.messages)
        )


def _size_of(message: Message) -> int:
    if isinstance(message, Results):
        return sum([_size(each.text + each.call.arguments, each.files) for each in message.results])
    return _size(message.text, message.files if isinstance(message, UserMessage) else ())


def _size(text: str, files: Iterable[File] = ()) -> int:
    size = len(text) if text.isascii() else len(text.encode())
    for file in files:
        pages = 1 if file.is_image else 1 + len(file.data) // PDF_PAGE_BYTES
        size += len(file.data) if file.is_text else pages * IMAGE_BYTES
    return size


async def load_files(store: Store, attachments: Iterable[Attachment] | None) -> tuple[File, ...]:
    files = []
    for each in attachments or ():
        if (data := await store.file(each.digest)) is None:
            raise StoreError(
                f"{store.place} lacks the file {each.name!r}. Restore it from a backup."
            )
        files.append(File(data, each.media_type, each.name))
    return tuple(files)


async def request_of(store: Store, state: State) -> Exchange:
    started = state.started
    return Exchange((UserMessage(started.text, await load_files(store, started.files)),))


def with_steers(request: Exchange, dropped: list[Turn]) -> Exchange:
    """What the user added stays for as long as the request, which it may have corrected."""
    steers = [UserMessage(steer.text) for turn in dropped for steer in turn.steers]
    return Exchange((*request.messages, *steers)) if steers else request


async def exchange_of(
    store: Store, turn: Turn, before: Turn | None, labels: bool, stopped: bool = False
) -> Exchange:
    messages = steers_as_messages(turn.steers, before)
    if turn.calls or turn.reply.text.strip():
        messages.append(turn.reply)
    if turn.calls:
        results = [
            _result(call, labels, await load_files(store, call.files), stopped)
            for call in turn.calls
        ]
        messages.append(Results(tuple(results)))
    correction = UserMessage(turn.correction) if turn.correction else None
    return Exchange((*messages, correction) if correction else tuple(messages), correction)


def steers_as_messages(steers: list[Steered], before: Turn | None) -> list[Message]:
    messages: list[Message] = [UserMessage(each.text) for each in steers]
    return [pause(), *messages] if messages and before and before.calls else messages


def pause(text: str = "Paused.") -> Reply:
    """Goes between a result and a user's message, which some providers refuse to see in a row."""
    return Reply(f"({text})")


def label_of(call: CallState) -> str:
    """What a result starts with, if the answer is to cite it."""
    return f"[{call.position + 1} {call.outcome}] "


def _result(call: CallState, labelled: bool, files: tuple[File, ...], stopped: bool) -> Result:
    if call.stage == "external":
        text = "Accepted, and its result has not come yet. Do not make this call again."
    elif call.outcome is None and stopped and not call.attempts:
        text = "Not run, because the request was stopped first."
    elif call.outcome is None and stopped:
        text = "Not finished, because the request was stopped."
    elif call.outcome is None and call.in_doubt:
        text = "Started, and may or may not have taken effect. Do not make this call again."
    elif call.outcome is None:
        text = "Still waiting, and not done yet. Do not make this call again."
    elif call.outcome == "ok":
        value = "Done." if call.result is None and call.took_effect else as_text(call.result)
        woken = call.via == "answer" and call.suspended
        source = (
            "A person ended the wait early, and said: "
            if woken
            else _SOURCES.get(call.via or "", "")
        )
        text = source + (value or '""')
    else:
        text = f"{call.outcome}: {call.result}"
    text = shorten_middle(text, MAX_SHOWN_CHARS)
    if call.edit and call.admitted:
        values = shorten_middle(as_text(call.admitted.args), MAX_SHOWN_CHARS)
        text = f"A person changed the arguments to {values}. {text}"
    label = label_of(call) if labelled and call.outcome else ""
    return Result(call.proposal, call.outcome, label + text, files)
