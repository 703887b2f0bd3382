"""What a model in JSON mode is told after its results, since a small one forgets the request.

No rule reads the words of a request or a result, and none suggests a call or a value for one.
"""

from dataclasses import dataclass

from sureloop.messages import Results
from sureloop.models.base import Request

# A longer request is not repeated at all, because a shortened one could lose a condition.
_MAX_REPEATED_CHARS = 400


@dataclass(frozen=True)
class Nudge:
    text: str = ""
    answer_only: bool = False  # The next reply may not call a tool.


def nudge(request: Request) -> Nudge:
    last = request.messages[-1]
    if not isinstance(last, Results):
        return Nudge()
    short = len(request.text) <= _MAX_REPEATED_CHARS
    reminder = f"The request was: {request.text}\n" if request.text and short else ""
    if all(result.outcome == "repeated" for result in last.results):
        return Nudge(f"{reminder}Tell the user what the results say.", answer_only=True)
    return Nudge(f"{reminder}If the results are enough, tell the user what they say.")
