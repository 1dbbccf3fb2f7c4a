"""What was done to the database that the load and the judge must allow for. Times are this machine's."""

import asyncio
import math
import time


class Timeline:
    def __init__(self) -> None:
        self.losses: list[tuple[float, float]] = []
        """From when to when the primary made commits that its replica never received."""
        self._offsets = [(time.time(), 0.0)]
        """Since when the database's clock has been how far ahead."""

    def begin_loss(self) -> None:
        self.losses.append((time.time(), math.inf))

    def end_loss(self) -> None:
        self.losses[-1] = (self.losses[-1][0], time.time())

    def may_be_lost(self, began: float, ended: float) -> bool:
        """Whether a commit that was made between these two times may have been forgotten."""
        return any(began <= until and since <= ended for since, until in self.losses)

    async def after_loss(self) -> None:
        while self.losses and self.losses[-1][1] == math.inf:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    def clock_stepped(self, offset: float) -> None:
        self._offsets.append((time.time(), offset))

    def real_time(self, database_time: float) -> float:
        """When the database's clock showed this. The offsets are so far apart that only one can fit."""
        ends = [since for since, _ in self._offsets[1:]] + [time.time()]
        return next(
            database_time - offset
            for (since, offset), until in zip(self._offsets, ends, strict=True)
            if since - 1 <= database_time - offset <= until + 1
        )
