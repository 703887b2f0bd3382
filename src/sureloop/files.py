"""Images, PDFs and text files that go with a request or a tool's result."""

import hashlib
import mimetypes
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sureloop.errors import UsageError
from sureloop.limits import MAX_FILE_BYTES
from sureloop.text import clean
from sureloop.values import Encodable

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF_TYPE = "application/pdf"
_OTHER_TEXT_TYPES = ("application/json", "application/xml", "application/yaml", "message/rfc822")


@dataclass(frozen=True, slots=True)
class Attachment:
    """What an event records of a file. The store keeps the bytes under `digest`."""

    digest: str
    media_type: str
    name: str
    size: int


@dataclass(frozen=True)
class File(Encodable):
    """An image, a PDF or UTF-8 text, for a model to read."""

    data: bytes = field(repr=False)
    media_type: str
    name: str = "file"

    def __post_init__(self) -> None:
        given = (self.data, bytes), (self.media_type, str), (self.name, str)
        if not all(isinstance(value, kind) for value, kind in given):
            raise UsageError('Make a File of bytes, as in File(data, "image/png", "scan.png").')
        name = clean(self.name[:200])
        media_type = self.media_type.partition(";")[0].strip().lower()
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "media_type", media_type.replace("image/jpg", "image/jpeg"))
        if len(self.data) > MAX_FILE_BYTES:
            raise UsageError(f"{name!r} is larger than {MAX_FILE_BYTES:,} bytes. Send less.")
        if not (self.is_image or self.is_text or self.media_type == PDF_TYPE):
            raise UsageError(
                f"{name!r} is {media_type[:100]!r}, which models do not read. "
                "Convert it to PNG, JPEG, GIF, WebP, PDF or text."
            )
        if self.is_text:
            try:
                _ = self.text
            except UnicodeError:
                raise UsageError(f"{name!r} is not UTF-8 text. Save it as UTF-8.") from None

    @property
    def is_image(self) -> bool:
        return self.media_type in IMAGE_TYPES

    @property
    def is_text(self) -> bool:
        return self.media_type.startswith("text/") or self.media_type in _OTHER_TEXT_TYPES

    @property
    def text(self) -> str:
        """The content of a text file."""
        return self.data.decode("utf-8-sig")

    @cached_property
    def attachment(self) -> Attachment:
        digest = hashlib.sha256(self.data).hexdigest()
        return Attachment(digest, self.media_type, self.name, len(self.data))


FileSpec = File | str | os.PathLike[str]


def read_files(given: Sequence[FileSpec]) -> list[File]:
    """Files as they are, and paths read from disk. An address is never fetched."""
    if not isinstance(given, list | tuple) or not all(
        isinstance(x, File | str | os.PathLike) for x in given
    ):
        raise UsageError('files is a list of paths or File values, as in files=["invoice.pdf"].')
    files: list[File] = []
    size = 0
    for each in given:
        files.append(each if isinstance(each, File) else _read(each))
        if (size := size + len(files[-1].data)) > MAX_FILE_BYTES:
            raise UsageError(f"The files hold more than {MAX_FILE_BYTES:,} bytes. Send fewer.")
    return files


def _read(path: str | os.PathLike[str]) -> File:
    if "://" in str(path):
        raise UsageError("Sureloop fetches no URL. Download the file, and give its path.")
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {str(path)!r:.300}: {why}. Check the path.") from None
    return File(data, media_type_of(Path(path).name), Path(path).name)


def media_type_of(name: str) -> str:
    """The type that a file's name implies. Anything unknown is tried as text."""
    guess = "image/webp" if name.lower().endswith(".webp") else mimetypes.guess_type(name)[0] or ""
    known = guess.startswith(("text/", "image/", "audio/", "video/")) or guess in (
        PDF_TYPE,
        *_OTHER_TEXT_TYPES,
    )
    return guess if known else "text/plain"
