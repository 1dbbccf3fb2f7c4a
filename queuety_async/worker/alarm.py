"""A sleep that other parts of the worker can cut short."""

import asyncio


class Alarm:
    """For one sleeper, who works out afresh what is due before each sleep. So an early ring is not kept."""

    def __init__(self) -> None:
        self._sleep: asyncio.Future[None] | None = None

    async def sleep(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._sleep = loop.create_future()
        timer = loop.call_later(seconds, self.ring)
        try:
            await self._sleep
        finally:
            timer.cancel()

    def ring(self) -> None:
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)
