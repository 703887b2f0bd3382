"""The JSON that the HTTP API takes and returns."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sureloop import Call, Limits, Pending
from sureloop.events import Status
from sureloop.lowlevel import Attachment
from sureloop.models import Usage

_AGENT = Field(None, description="Needed if the console has several.")


class Problem(BaseModel):
    detail: str = Field(description="What is wrong, and how to fix it.")


PROBLEMS: dict[int | str, dict[str, Any]] = {
    code: {"model": Problem, "description": why}
    for code, why in {
        400: "The body cannot be read, or the Host is not allowed.",
        401: "Not signed in.",
        403: "Not allowed.",
        404: "There is no such run, conversation or file, or it is somebody else's.",
        409: "The decision is late, contradicts another or fails a check, or the key is taken.",
        413: "The body is too large.",
        415: "The body is not JSON.",
        422: "A value is not valid.",
        503: "The store cannot be used.",
    }.items()
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Start(Body):
    text: str = Field(min_length=1, description="The request.")
    agent: str | None = _AGENT
    conversation: str | None = Field(None, description="That of an earlier run of yours.")


class Direct(Body):
    tool: str = Field(min_length=1)
    args: dict[str, Any] = {}
    agent: str | None = _AGENT


class Approve(Body):
    args: dict[str, Any] | None = Field(default=None, description="New values for editable fields.")
    always: bool = Field(
        default=False, description="Also approve later calls, if the item is `standing`."
    )


class Reject(Body):
    reason: str = Field("", description="The model is told it.")


class Several(Body):
    calls: list[str] = Field(min_length=1, description="The ids of pending items.")


class RejectSeveral(Several, Reject):
    pass


class Settle(Body):
    happened: bool
    result: Any = Field(None, description="What the model is told.")


class Text(Body):
    text: str = Field(min_length=1)


class Resume(Body):
    limits: Limits = Field(Limits(), description="Only the fields that are given change.")


class Prune(Body):
    before: float | None = Field(None, description="A Unix time.")
    user: str | None = None
    agent: str | None = Field(None, description="By default all of the console's agents.")


class Pruned(BaseModel):
    deleted: int


class Complete(Body):
    ref: str = Field(min_length=1, description="The one given to `Deferred`, or the call's key.")
    result: Any = None
    error: str | None = Field(None, description="Give this if the work failed.")
    agent: str | None = _AGENT


class Completed(BaseModel):
    run_id: str


class _Run(BaseModel, from_attributes=True):
    id: str
    agent: str
    user: str | None
    conversation: str | None
    text: str
    status: Status
    reason: str | None
    pending: list[Pending]
    steps: int
    seconds: float
    usage: Usage


class RunSummary(_Run):
    """`text` is the request's first 200 characters, and `pending` the first few items."""

    created: float
    updated: float
    waiting: int = Field(description="How many items wait for a person.")
    changed: bool | None = Field(description="Whether a write took effect, if that is known.")


class RunPage(BaseModel):
    runs: list[RunSummary]
    next_offset: int | None


class CallPage(BaseModel):
    calls: list[Call]
    next_offset: int | None


class RunDetail(_Run):
    parent: str | None
    detail: str | None
    output: Any
    calls: list[Call]
    limits: Limits
    files: list[Attachment]
    children: list["RunDetail"]
