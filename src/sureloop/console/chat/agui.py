"""AG-UI. One Sureloop run spans several of its runs, each ended by an interrupt."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sureloop import Call, File
from sureloop.console.access import SignedIn
from sureloop.console.chat import transcript
from sureloop.console.chat.bodies import Body, Id, inline_file, read
from sureloop.console.chat.reply import History, Reply, Writer, standing
from sureloop.console.chat.thread import Choice, Message, Thread
from sureloop.console.chat.transcript import Question, QuestionId, Step, Words
from sureloop.console.service import Served
from sureloop.errors import DecisionError, UsageError
from sureloop.events import Answered
from sureloop.lowlevel import Attachment, State
from sureloop.text import as_text

router = APIRouter()

_ANSWER = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class Source(Body):
    type: str
    value: str
    mime_type: str = ""


class Part(Body):
    type: str
    text: str = ""
    source: Source | None = None
    metadata: Any = None

    def file(self) -> File:
        source, about = self.source, self.metadata if isinstance(self.metadata, dict) else {}
        encoded = source.value if source and source.type == "data" else None
        name = str(about.get("filename") or self.type)
        return inline_file(encoded, source.mime_type if source else "", name)


class CallId(Body):
    id: str


class Entry(Body):
    """A message of the browser's history. Only the last one's content is read."""

    id: Id
    role: str
    content: Any = None
    tool_calls: list[CallId] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        if isinstance(self.content, str):
            return Message(self.id, self.content, [])
        parts = read(list[Part], self.content, "content")
        text = "\n".join(part.text for part in parts if part.type == "text")
        return Message(self.id, text, [part.file() for part in parts if part.type != "text"])


class Payload(Body):
    approved: bool | None = None
    reason: str | None = None
    answer: str | None = None
    edited_args: Any = None


class Resume(Body):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Payload | None = None

    def choice(self) -> Choice:
        question, payload = QuestionId.parse(self.interrupt_id), self.payload or Payload()
        if self.status == "cancelled":
            return Choice(question, None)
        if payload.edited_args is not None:  # Ignoring them would run values that nobody wants.
            raise UsageError("A chat cannot edit a call. Reject it, or edit it in the console.")
        if payload.approved is not None:
            reason = payload.reason or ""
            return Choice(question, "approved" if payload.approved else "rejected", reason)
        if payload.answer is None:
            raise UsageError('A payload is {"approved": true or false}, or {"answer": "..."}.')
        return Choice(question, "answered", payload.answer)


class RunInput(Body):
    thread_id: Id
    run_id: Id
    messages: list[Entry] = Field(default_factory=list)
    resume: Annotated[list[Resume], Field(max_length=1000)] | None = None
    forwarded_props: Any = None

    def open_calls(self) -> list[str]:
        answered = {entry.tool_call_id for entry in self.messages}
        calls = (call.id for entry in self.messages for call in entry.tool_calls or ())
        return [call for call in calls if call not in answered]


@router.post("/ag-ui")
async def run_agent(
    agent: str,
    body: RunInput,
    request: Request,
    service: Served,
    person: SignedIn,
    wait: bool = False,
) -> Response:
    thread = Thread(request, service, person, agent, body.thread_id)
    writer = AgUiWriter(thread.base, body)
    last = body.messages[-1] if body.messages else None
    is_new = last and last.role == "user" and not transcript.MESSAGE_ID.fullmatch(last.id)
    message = last.message() if last and is_new else None
    props = body.forwarded_props
    go_on = isinstance(props, dict) and props.get("continue") is True
    open_calls = body.open_calls()
    try:
        if body.resume:
            choices = [entry.choice() for entry in body.resume]
            await _check_complete(thread, choices)
            # A message is new only if it follows the calls that were asked about.
            place = await thread.decide(choices, then=message if open_calls else None)
        elif message:
            place = await thread.say(message, retry=go_on)
        elif latest := await thread.come_back(go_on=go_on):
            place = latest
        else:
            writer.send("RUN_FINISHED", **writer.ids)
            return Response(writer.take(), media_type="text/event-stream")
    except DecisionError as error:
        writer.fail(str(error))
        return Response(writer.take(), media_type="text/event-stream")
    if place.replay:
        journal = await thread.journal(place.words.run_id)
        history = await thread.history(journal.state, place.since)
        writer.snapshot(history)
        steps = [step for step in history if isinstance(step, Step)]
        open_calls = [call.id for step in steps for call in step.calls if not call.outcome]
    return Reply(thread, place, writer, open_calls, wait)


async def _check_complete(thread: Thread, choices: Sequence[Choice]) -> None:
    first, answered = choices[0].question, {choice.question.item for choice in choices}
    for question in await thread.questions(await thread.journal(first.run_id)):
        if question.id.seq == first.seq and question.item.id not in answered:
            raise DecisionError("Answer every open interrupt in one resume.")


class AgUiWriter(Writer):
    def __init__(self, base: str, body: RunInput) -> None:
        super().__init__(base)
        self.ids = {"threadId": body.thread_id, "runId": body.run_id}
        self.send("RUN_STARTED", **self.ids)

    def begin_text(self, step: str) -> None:
        self.send("TEXT_MESSAGE_START", messageId=step, role="assistant")

    def add_text(self, step: str, text: str) -> None:
        self.send("TEXT_MESSAGE_CONTENT", messageId=step, delta=text)

    def end_text(self, step: str) -> None:
        self.send("TEXT_MESSAGE_END", messageId=step)

    async def take_back_text(self, step: str, history: History) -> None:
        self.end_text(step)
        self.snapshot(await history())

    def call(self, step: str, part: str, tool: str, args: dict[str, Any]) -> None:
        self.send("TOOL_CALL_START", toolCallId=part, toolCallName=tool, parentMessageId=step)
        self.send("TOOL_CALL_ARGS", toolCallId=part, delta=as_text(args))
        self.send("TOOL_CALL_END", toolCallId=part)

    def result(self, part: str, call: Call) -> None:
        message = self._tool_message(part, call)
        self.send("TOOL_CALL_RESULT", messageId=message.pop("id"), **message)

    def finish(self, state: State, questions: Sequence[Question]) -> None:
        outcome: dict[str, Any] = {"type": "cancelled"}
        if questions:
            outcome = {"type": "interrupt", "interrupts": list(map(_interrupt, questions))}
        elif state.status in ("done", "waiting"):  # No open call is the browser's to run.
            outcome = {"type": "success", "pendingToolCallIds": []}
        output = state.ended.output if isinstance(state.ended, Answered) else None
        result = standing(state) | {"output": output}
        self.send("RUN_FINISHED", **self.ids, outcome=outcome, result=result)

    def fail(self, message: str) -> None:
        self.send("RUN_ERROR", message=message)

    def snapshot(self, history: Sequence[Words | Step]) -> None:
        messages: list[dict[str, Any]] = []
        for each in history:
            if isinstance(each, Words):
                content = self._content(each.text, each.run_id, each.files)
                messages.append({"id": each.id, "role": "user", "content": content})
                continue
            message: dict[str, Any] = {"id": each.id, "role": "assistant", "content": each.text}
            if each.calls:
                message["toolCalls"] = list(map(_tool_call, each.calls))
            messages += [message, *(self._tool_message(c.id, c) for c in each.calls if c.outcome)]
        # The client keeps the messages that it knows in place, and would put the others after them.
        self.send("MESSAGES_SNAPSHOT", messages=[])
        self.send("MESSAGES_SNAPSHOT", messages=messages)

    def _tool_message(self, part: str, call: Call) -> dict[str, Any]:
        text = transcript.error_of(call) or as_text(call.result)
        content = self._content(text, call.run_id, call.files)
        return {"id": f"result-{part}", "role": "tool", "toolCallId": part, "content": content}

    def _content(self, text: str, run_id: str, files: Sequence[Attachment]) -> Any:
        parts: list[dict[str, Any]] = [{"type": "text", "text": text}]
        for file in files:
            url = transcript.file_url(self.base, run_id, file)
            kind = "image" if file.media_type.startswith("image/") else "document"
            source = {"type": "url", "value": url, "mimeType": file.media_type}
            parts.append({"type": kind, "source": source, "metadata": {"filename": file.name}})
        return parts if files else text


def _tool_call(call: Call) -> dict[str, Any]:
    function = {"name": call.tool, "arguments": as_text(call.args)}
    return {"id": call.id, "type": "function", "function": function}


def _interrupt(question: Question) -> dict[str, Any]:
    item, is_approval = question.item, question.item.kind == "approval"
    interrupt = {
        "id": str(question.id),
        "reason": "tool_call" if is_approval else "input_required",
        "toolCallId": question.part_id,
        "message": question.text,
        "responseSchema": _APPROVAL if is_approval else _ANSWER,
    }
    if item.expires_at:
        with suppress(ValueError, OverflowError, OSError):  # No date lies after the year 9999.
            interrupt["expiresAt"] = datetime.fromtimestamp(item.expires_at, UTC).isoformat()
    return interrupt
