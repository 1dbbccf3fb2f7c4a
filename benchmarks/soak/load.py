"""Dispatch the load, and remember what was promised."""

import asyncio
import itertools
import random
import time
from array import array
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from benchmarks.soak import app as soak
from queuety_async import DatabaseUnavailable

T = TypeVar("T")

EVENTS = 4
MOST_RUNS_STARTING = 200
MOST_BURSTS_WAITING = 5
LIMITED = ("call_provider", "serial", "metered")
JOBS_A_SECOND = {"call_provider": 80, "serial": 25, "metered": 20, "pay": 10, "threaded": 2, "flaky": 1}


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    """For calls with an idempotency key, which are safe to repeat."""
    while True:
        with suppress(DatabaseUnavailable):
            return await call()
        await asyncio.sleep(0.2)


class Load:
    def __init__(self, seed: int, plain_a_second: int) -> None:
        self.job_ids = array("q")
        """By key. It is 0 where the dispatch raised, and so may have made one job or none."""
        self.kinds: list[str] = []
        self.runs: dict[int, tuple[str, int]] = {}
        """The kind and key of each run whose dispatch returned."""
        self.surprises: list[Exception] = []
        self._random = random.Random(seed)
        self._rates = {"plain": plain_a_second, "doomed": 1, **JOBS_A_SECOND}
        self._burst_ends: dict[str, list[int]] = {kind: [] for kind in self._rates}
        self._run_keys = itertools.count()

    async def run(self, seconds: float) -> None:
        """Each second's share goes in one burst, which keeps the budgets tight. A late one catches up."""
        began = time.monotonic()
        room = asyncio.Semaphore(MOST_RUNS_STARTING)
        async with asyncio.TaskGroup() as tasks:
            for second in range(int(seconds)):
                await asyncio.sleep(began + second - time.monotonic())
                for kind, count in self._rates.items():
                    if kind not in LIMITED or not await self._is_far_behind(kind):
                        await self._dispatch(kind, count)
                        self._burst_ends[kind].append(self.job_ids[-1])
                for start in (self._order, self._order, self._spender, self._wanderer, self._counter):
                    await room.acquire()
                    tasks.create_task(self._heeding(start(next(self._run_keys)), room))

    async def _heeding(self, calls: Awaitable[None], room: asyncio.Semaphore) -> None:
        try:
            await calls
        except Exception as error:
            self.surprises.append(error)
        finally:
            room.release()

    async def _is_far_behind(self, kind: str) -> bool:
        """A budget that is kept full is enough. A longer backlog would only have to be waited for."""
        ends = self._burst_ends[kind]
        if len(ends) < MOST_BURSTS_WAITING:
            return False
        status = await insist(soak.app.jobs.get(ends[-MOST_BURSTS_WAITING]).status)
        return bool(status.status == "pending")

    async def _dispatch(self, kind: str, count: int) -> None:
        while True:
            keys = range(len(self.kinds), len(self.kinds) + count)
            self.kinds += [kind] * count
            calls = [getattr(soak, kind).bind(key, *self._arguments(kind)) for key in keys]
            try:
                self.job_ids.extend([job.id for job in await soak.app.jobs.dispatch_many(calls)])
                return
            except DatabaseUnavailable:
                self.job_ids.extend([0] * count)
                await insist(partial(soak.app.jobs.list, limit=1))

    def _arguments(self, kind: str) -> tuple[int, ...]:
        return (self._random.randrange(4), self._random.randint(1, 5)) if kind == "call_provider" else ()

    async def _start(self, kind: str, key: int, **state: object) -> Any:
        definition = getattr(soak, kind).idempotency_key(f"{kind}:{key}")
        run = await insist(partial(definition.dispatch, {"key": key, **state}))
        self.runs[run.id] = (kind, key)
        return run

    async def _order(self, key: int) -> None:
        pause = self._random.choice([0, 0.05, 0.3, 1])
        run = await self._start("order", key, tenant=key % 2)
        await asyncio.sleep(pause)
        signal = partial(run.signal, "approval", {"of": key}, idempotency_key="approval")
        await asyncio.gather(insist(signal), insist(signal))

    async def _spender(self, key: int) -> None:
        await self._start("spender", key, items=list(range(soak.BRANCHES)))

    async def _wanderer(self, key: int) -> None:
        await self._start("wanderer", key)

    async def _counter(self, key: int) -> None:
        machine = await self._start("counter", key, count=0)
        sends = [partial(machine.send, "add", idempotency_key=f"add:{n}") for n in range(EVENTS)]
        await asyncio.gather(*map(insist, sends))
        await insist(partial(machine.send, "close", idempotency_key="close"))
