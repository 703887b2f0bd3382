"""How much a run may use, and how large its parts may be."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sureloop.errors import UsageError

MAX_ID_CHARS = 200  # A run id, user, conversation, agent name or `by`.
MAX_TEXT_CHARS = 1_000_000  # A request, metadata, one call's arguments, or a recorded result.
MAX_SHOWN_CHARS = 40_000  # What a model is shown of one result.
MAX_NESTING = 64  # Of arguments, typed answers and metadata.
MAX_CALLS_PER_REPLY = 500
MAX_CHILD_DEPTH = 5
MAX_AMOUNT_DIGITS = 2000  # Before or after the point, in what a call takes from a budget.
MAX_FILE_BYTES = 64 * 2**20  # Of one file, and of a request's files together.

_Count = Annotated[int, Field(gt=0)]
_Amount = Annotated[float, Field(gt=0)]


class Limits(BaseModel):
    """Hard bounds on one run. As an override, only the fields that were given apply."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    steps: _Count = 25
    seconds: _Amount = 600
    tokens: _Count | None = None
    cost_usd: _Amount | None = None
    invalid_replies: _Count = 3
    repeats: _Count = 3
    approval_seconds: _Amount = 86_400

    if not TYPE_CHECKING:  # Type checkers should see the fields as the parameters.

        def __init__(self, /, **limits: Any) -> None:
            try:
                super().__init__(**limits)
            except ValidationError as error:
                first = error.errors()[0]
                raise UsageError(f"Limits.{first['loc'][0]}: {first['msg']}.") from None

    def changes(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)
