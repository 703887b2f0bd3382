"""Reading what a browser sends."""

import base64
from typing import Annotated, Any, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from sureloop import File
from sureloop.errors import UsageError
from sureloop.lowlevel import MAX_ID_CHARS, media_type_of

T = TypeVar("T")
Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_CHARS)]


class Body(BaseModel):
    """Only the fields that are declared are read. It is strict, so that "no" approves nothing."""

    model_config = ConfigDict(alias_generator=to_camel, strict=True)


def read(kind: type[T], value: Any, name: str) -> T:
    """Validate a part of the body that is read only in some requests."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestValidationError([first | {"loc": (name, *first["loc"])}]) from None


def inline_file(encoded: str | None, media_type: str, name: str) -> File:
    """A file from its base64 text, which is None if the browser gave an address instead."""
    if encoded is None:
        raise UsageError("Sureloop fetches no URL. Send the file's content, in base64.")
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise UsageError(f"The content of {name!r:.80} is not base64. Encode it so.") from None
    # Browsers often give a text file a wrong type or none.
    trusted = media_type.startswith(("image/", "application/pdf"))
    return File(data, media_type if trusted else media_type_of(name), name)
