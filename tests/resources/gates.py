"""Jobs that run until a test lets them end."""

import asyncio
from collections import defaultdict

from tests.support.waiting import eventually


class Gates:
    def __init__(self, app):
        self.started = []
        self._app = app
        self._gates = defaultdict(asyncio.Event)
        self._is_all_open = False
        self.job = app.job(self._held, name="held")

    async def _held(self, name: str) -> None:
        self.started.append(name)
        if not self._is_all_open:
            await self._gates[name].wait()

    async def dispatch(self, name, **options):
        return await self.job.options(**options).dispatch(name)

    async def dispatch_many(self, name, count, **options):
        return await self._app.jobs.dispatch_many(
            self.job.options(**options).bind(name) for _ in range(count)
        )

    async def start(self, name, **options):
        """Dispatch one, and wait until it runs."""
        job = await self.dispatch(name, **options)
        await self.running(name)
        return job

    async def running(self, name, count=1):
        await eventually(lambda: self.started.count(name) >= count)

    def open(self, *names):
        for name in names:
            self._gates[name].set()

    def open_all(self):
        self._is_all_open = True
        self.open(*self._gates)


async def waits_for(job, reason):
    """Wait until this is why the job waits, and return the explanation."""

    async def probe():
        why = await job.explain()
        return why if why.reason == reason else None

    return await eventually(probe)
