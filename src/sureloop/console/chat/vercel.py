"""The UI message stream of Vercel's AI SDK, as `useChat` reads it."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sureloop import Call, File
from sureloop.console.access import SignedIn
from sureloop.console.chat import transcript
from sureloop.console.chat.bodies import Body, Id, inline_file
from sureloop.console.chat.reply import History, Reply, Writer, standing
from sureloop.console.chat.thread import Choice, Message, Thread
from sureloop.console.chat.transcript import Question, QuestionId, Step, Words
from sureloop.console.service import Served
from sureloop.errors import UsageError
from sureloop.lowlevel import Attachment, State
from sureloop.text import dumps

router = APIRouter()


class Approval(Body):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Part(Body):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str = ""
    approval: Approval | None = None

    def file(self) -> File:
        scheme, base64, encoded = self.url.partition(";base64,")
        inline = scheme.startswith("data:") and base64
        return inline_file(encoded if inline else None, self.media_type, self.filename or "file")


class Entry(Body):
    id: Id
    role: str
    parts: list[Part]

    def message(self) -> Message:
        text = "\n".join(part.text for part in self.parts if part.type == "text")
        return Message(self.id, text, [part.file() for part in self.parts if part.type == "file"])

    def choices(self) -> list[Choice]:
        given = [part.approval for part in self.parts if part.state == "approval-responded"]
        return [
            Choice(QuestionId.parse(a.id), "approved" if a.approved else "rejected", a.reason or "")
            for a in given
            if a and a.approved is not None
        ]

    def open_calls(self) -> list[str]:
        parts = (part for part in self.parts if not part.state.startswith("output-"))
        return [part.tool_call_id for part in parts if part.tool_call_id]


class ChatInput(Body):
    id: Id
    messages: Annotated[list[Entry], Field(min_length=1)]
    trigger: str = "submit-message"
    message_id: str | None = None


@router.post("/vercel")
async def send_messages(
    agent: str,
    body: ChatInput,
    request: Request,
    service: Served,
    person: SignedIn,
    wait: bool = False,
) -> Response:
    thread = Thread(request, service, person, agent, body.id)
    last = next((each for each in body.messages if each.id == body.message_id), body.messages[-1])
    retry = body.trigger == "regenerate-message"
    if retry or last.role == "user":
        if last.role != "user":
            raise UsageError("Only the answer to a user's message can be asked for again.")
        place = await thread.say(last.message(), retry=retry)
        return Reply(thread, place, VercelWriter(thread.base, _reply_id(place.words)), (), wait)
    if not (choices := last.choices()):
        raise UsageError("There is nothing to send. Add a message, or respond to an approval.")
    place, open_calls = await thread.decide(choices), last.open_calls()
    writer = VercelWriter(thread.base, last.id, [p.tool_call_id for p in last.parts if p.approval])
    return Reply(thread, place, writer, open_calls, wait)


@router.get("/vercel/{chat}/stream")
async def resume_stream(
    agent: str, chat: str, request: Request, service: Served, person: SignedIn, wait: bool = False
) -> Response:
    """Even a finished reply is sent, since it may have ended after the page read the messages."""
    thread = Thread(request, service, person, agent, chat)
    if not (place := await thread.come_back()):
        return Response(status_code=204)
    return Reply(thread, place, VercelWriter(thread.base, _reply_id(place.words)), (), wait)


@router.get("/vercel/{chat}/messages")
async def read_messages(
    agent: str, chat: str, request: Request, service: Served, person: SignedIn
) -> Response:
    thread = Thread(request, service, person, agent, chat)
    messages: list[dict[str, Any]] = []
    for each in await thread.history():
        if isinstance(each, Words):
            parts = [*_files(thread.base, each.run_id, each.files), _text(each.text)]
            messages.append({"id": each.id, "role": "user", "parts": parts})
            messages.append({"id": _reply_id(each), "role": "assistant", "parts": []})
        else:
            messages[-1]["parts"] += _parts(thread.base, each)
    return Response(dumps([m for m in messages if m["parts"]]), media_type="application/json")


class VercelWriter(Writer):
    last_frame = b"data: [DONE]\n\n"

    def __init__(self, base: str, message_id: str, asked: Sequence[str | None] = ()) -> None:
        super().__init__(base)
        self.headers["x-vercel-ai-ui-message-stream"] = "v1"
        self._asked, self._step = set(asked), ""
        self.send("start", messageId=message_id)
        if asked:  # The client posts again for as long as its last step holds a decision.
            self._enter("after the decisions")

    def _enter(self, step: str) -> None:
        if step != self._step:
            self._leave()
            self.send("start-step")
            self._step = step

    def _leave(self) -> None:
        if self._step:
            self.send("finish-step")

    def begin_text(self, step: str) -> None:
        self._enter(step)
        self.send("text-start", id=step)

    def add_text(self, step: str, text: str) -> None:
        self.send("text-delta", id=step, delta=text)

    def end_text(self, step: str) -> None:
        self.send("text-end", id=step)

    async def take_back_text(self, step: str, history: History) -> None:
        self.send("reset-step")

    def call(self, step: str, part: str, tool: str, args: dict[str, Any]) -> None:
        self._enter(step)
        given = {"toolCallId": part, "toolName": tool, "input": args}
        self.send("tool-input-available", **given, providerExecuted=True)

    def result(self, part: str, call: Call) -> None:
        if call.outcome == "ok":
            self.send("tool-output-available", toolCallId=part, output=call.result)
        elif call.outcome == "rejected":
            if part not in self._asked:  # A denied part must have an approval.
                self.send("tool-approval-request", toolCallId=part, approvalId=part)
                self.send("tool-approval-response", approvalId=part, approved=False)
            self.send("tool-output-denied", toolCallId=part)
        else:
            self.send("tool-output-error", toolCallId=part, errorText=transcript.error_of(call))
        for file in _files(self.base, call.run_id, call.files):
            self.send(file.pop("type"), **file)

    def finish(self, state: State, questions: Sequence[Question]) -> None:
        for question in questions:
            if question.item.kind == "approval":
                ids = {"toolCallId": question.part_id, "approvalId": str(question.id)}
                self.send("tool-approval-request", **ids, reason=question.text)
            else:  # The protocol has no such pause, so the user's next message is the answer.
                self.send("text-start", id=question.part_id)
                self.add_text(question.part_id, question.text)
                self.end_text(question.part_id)
        self._leave()
        reason = {"done": "stop", "waiting": "tool-calls"}.get(state.status, "other")
        self.send("finish", finishReason=reason, messageMetadata=standing(state))

    def fail(self, message: str) -> None:
        self.send("error", errorText=message)


def _reply_id(words: Words) -> str:
    return f"{words.id}-reply"


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _files(base: str, run_id: str, files: Sequence[Attachment]) -> list[dict[str, Any]]:
    return [
        {
            "type": "file",
            "url": transcript.file_url(base, run_id, file),
            "mediaType": file.media_type,
            "filename": file.name,
        }
        for file in files
    ]


def _parts(base: str, step: Step) -> list[dict[str, Any]]:
    parts = [{"type": "step-start"}, *([_text(step.text)] if step.text else [])]
    for call in step.calls:
        part: dict[str, Any] = {"type": f"tool-{call.tool}", "toolCallId": call.id}
        part |= {"input": call.args, "providerExecuted": True, "state": "input-available"}
        if call.outcome == "ok":
            part |= {"state": "output-available", "output": call.result}
        elif call.outcome == "rejected":
            part |= {"state": "output-denied", "approval": {"id": call.id, "approved": False}}
        elif call.outcome:
            part |= {"state": "output-error", "errorText": transcript.error_of(call)}
        parts += [part, *_files(base, call.run_id, call.files)]
    return parts
