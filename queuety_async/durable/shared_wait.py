"""Let the tasks of one body wait for the same thing, with only one of them asking for it."""

import asyncio
from collections.abc import Awaitable, Callable


class SharedWait:
    def __init__(self) -> None:
        self.times_ended = 0
        self._lock = asyncio.Lock()

    async def join(self, wait: Callable[[], Awaitable[object]], *, times_ended: int) -> None:
        """Return once a wait has ended since the caller read `times_ended`. If none is open, call `wait`."""
        async with self._lock:
            if self.times_ended == times_ended:
                await wait()
                self.times_ended += 1
