"""Several models as one: the next takes over when one is unavailable."""

import logging
import time
from dataclasses import replace

from sureloop.concurrency import invoke
from sureloop.errors import ModelError, UsageError
from sureloop.messages import Reply
from sureloop.models.base import Model, Request, context_tokens_of, is_priced, name_of
from sureloop.models.hosted import Hosted
from sureloop.models.strings import from_string
from sureloop.models.wire import Watched, require_context_tokens

log = logging.getLogger("sureloop.models")

RETRY_SECONDS = 2  # How long a hosted model may spend on retries while another could answer.


class Fallback:
    """Asks each model in turn until one is available, at any step of a run.

    A model that was unavailable goes to the back of the line for `cooldown` seconds. Any other
    failure, such as a wrong key, fails the run, so that it is seen and fixed.
    """

    def __init__(
        self, *models: Model | str, cooldown: float = 30, context_tokens: int | None = None
    ) -> None:
        if not (isinstance(cooldown, int | float) and cooldown >= 0):
            raise UsageError("cooldown is a number of seconds, 0 or more.")
        self.models = [from_string(model) if isinstance(model, str) else model for model in models]
        if not models or not all(hasattr(model, "reply") for model in self.models):
            raise UsageError('Give Fallback its models, as in Fallback("openai:A", "anthropic:B").')
        self.name = name_of(self.models[0])
        self._cooldown = cooldown
        self._context_tokens = require_context_tokens(context_tokens)
        self._resting_until = [0.0] * len(models)

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(name_of, self.models))})"

    @property
    def priced(self) -> bool:
        return all(is_priced(model) for model in self.models)

    @property
    def context_tokens(self) -> int | None:
        """The smallest window that is known, since any of the models may get the next request."""
        known = (tokens for model in self.models if (tokens := context_tokens_of(model)))
        return self._context_tokens or min(known, default=None)

    @context_tokens.setter
    def context_tokens(self, tokens: int | None) -> None:
        self._context_tokens = require_context_tokens(tokens)

    async def reply(self, request: Request) -> Reply:
        now = time.monotonic()
        order = sorted(range(len(self.models)), key=lambda n: self._resting_until[n] > now)
        sink = Watched(request.stream) if request.stream else None
        failures = []
        for n in order:
            model, deadline = self.models[n], request.deadline
            if n != order[-1] and isinstance(model, Hosted):
                # A hosted model uses the deadline only to limit its retries.
                deadline = min(deadline, time.monotonic() + RETRY_SECONDS)
            try:
                reply: Reply = await invoke(
                    model.reply, replace(request, deadline=deadline, stream=sink)
                )
            except ModelError as error:
                if error.reason != "model_unavailable":
                    raise
                log.warning("model=%s is unavailable", name_of(model))
                self._resting_until[n] = time.monotonic() + self._cooldown
                failures.append(str(error))
                if sink:
                    sink.discard()
                if request.on_retry and n != order[-1]:
                    await request.on_retry(f"{name_of(model)} is unavailable", 0)
            else:
                self._resting_until[n] = 0
                unnamed = isinstance(reply, Reply) and not reply.model
                return replace(reply, model=name_of(model)) if unnamed else reply
        raise ModelError(f"No model is available. {' '.join(failures)}", "model_unavailable")
