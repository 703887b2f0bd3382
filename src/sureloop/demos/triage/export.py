"""Read issues from the JSON that `gh issue list` writes."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from sureloop import UsageError
from sureloop.text import clean

COMMAND = (
    "gh issue list --state all --limit 50000"
    " --json number,title,body,state,labels,comments > issues.json"
)
MAX_BYTES = 1_000_000_000

State = Literal["open", "closed"]
Number = Annotated[int, Field(ge=1, le=2**31)]
Text = Annotated[str, AfterValidator(clean)]


def _lower(state: Any) -> Any:
    return state.lower() if isinstance(state, str) else state


class Label(BaseModel):
    name: Text


class Author(BaseModel):
    login: Text


class Comment(BaseModel):
    author: Author | None = None  # None for a deleted account.
    body: Text


class Issue(BaseModel):
    number: Number
    title: Text
    body: Text | None
    state: Annotated[State, BeforeValidator(_lower)]
    labels: list[Label]
    comments: list[Comment]


_ISSUES = TypeAdapter(Annotated[list[Issue], Field(fail_fast=True)])


def read_issues(path: Path) -> list[Issue]:
    """The file's issues, or a `UsageError` that says what is wrong and how to make the file."""
    try:
        with path.open("rb") as file:  # It may be a pipe, which has no size to look at.
            data = b"" if path.stat().st_size > MAX_BYTES else file.read(MAX_BYTES + 1)
        if max(path.stat().st_size, len(data)) > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES:,} bytes. Export fewer issues.")
        issues = _ISSUES.validate_python(json.loads(data))
    except OSError as error:
        problem = str(error.strerror).lower()
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        match first["loc"]:
            case (int(index), *field) if field:
                problem = f"item {index + 1}, {'.'.join(map(str, field))}: {first['msg']}"
            case _:
                problem = "it is not a list of issues"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error})"
    else:
        seen: dict[int, Issue] = {}
        clash = next((i for i in issues if seen.setdefault(i.number, i) != i), None)
        if issues and not clash:
            return list(seen.values())
        problem = f"two issues have the number {clash.number}" if clash else "it holds no issues"
    raise UsageError(f"Cannot load {path}: {problem}. Make the file with: {COMMAND}")
