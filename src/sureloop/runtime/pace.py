"""Limits how many runs begin a step in one turn of the event loop.

Without this, thousands of runs move in lockstep. Each turn of the loop then takes seconds, during
which the rest of the program stands still, and every short-lived object lives long enough to burden
the garbage collector. A run waits here only while the loop is busy, and never for another's model.
"""

import asyncio
from collections import deque
from weakref import WeakKeyDictionary

STEPS_PER_TURN = 8


class _Queue:
    def __init__(self) -> None:
        self._room = STEPS_PER_TURN
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._room:
            self._room -= 1
            return
        if not self._waiting:
            loop.call_soon(self._let_in, loop)
        self._waiting.append(admitted := loop.create_future())
        await admitted

    def _let_in(self, loop: asyncio.AbstractEventLoop) -> None:
        self._room = STEPS_PER_TURN
        while self._waiting and self._room:
            self._room -= 1
            if not (admitted := self._waiting.popleft()).cancelled():
                admitted.set_result(None)
        if self._waiting:
            loop.call_soon(self._let_in, loop)


_queues = WeakKeyDictionary[asyncio.AbstractEventLoop, _Queue]()


async def wait_for_turn() -> None:
    loop = asyncio.get_running_loop()
    await (_queues.get(loop) or _queues.setdefault(loop, _Queue())).wait(loop)
