"""How long one request to a model may take."""

from dataclasses import dataclass

from sureloop.errors import UsageError


@dataclass(frozen=True, init=False)
class Timeout:
    """Seconds for one attempt: to connect, for the next bytes to arrive, and in all.

    A reply that is not streamed is silent until it is complete, so `read` follows a `total` that
    is given alone, and `total` is never less than a `read` that is given alone.
    """

    connect: float
    read: float
    total: float

    def __init__(
        self, connect: float = 10, read: float | None = None, total: float | None = None
    ) -> None:
        given = [connect, *(seconds for seconds in (read, total) if seconds is not None)]
        if not all(isinstance(seconds, int | float) and 0 < seconds < 1e9 for seconds in given):
            raise UsageError("A model's timeout is a number of seconds above 0, or a Timeout.")
        read = read or total or 300
        vars(self).update(connect=connect, read=read, total=total or max(read, 600))
