"""Dispatch the load, and remember what was promised."""

import asyncio
import itertools
import math
import random
import time
from array import array
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from benchmarks.soak import app as soak
from benchmarks.soak.timeline import Timeline
from queuety_async import DatabaseUnavailable, NotFound

T = TypeVar("T")

EVENTS = 4
EDITS = 6
STREAMS, BUSY_STREAMS = 1000, 10
BILLS_A_PAYER = 20
MOST_RUNS_STARTING = 200
MOST_BURSTS_WAITING = 5
LIMITED = ("call_provider", "ask_model", "serial", "metered", "converse", "embed", "append")
JOBS_A_SECOND = {
    "call_provider": 80,
    "ask_model": 40,
    "serial": 25,
    "metered": 20,
    "pay": 10,
    "threaded": 2,
    "flaky": 1,
    "doomed": 1,
    "greet": 2,
    "bill": 20,
    "converse": 10,
    "append": 100,
    "embed": 55,
}


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    """For calls with an idempotency key, which are safe to repeat."""
    while True:
        with suppress(DatabaseUnavailable):
            return await call()
        await asyncio.sleep(0.2)


class Burst(NamedTuple):
    """Jobs whose dispatch returned, and the times between which it committed."""

    keys: range
    began: float
    ended: float


class Load:
    def __init__(self, seed: int, plain_a_second: int, scale: float, timeline: Timeline) -> None:
        self.timeline = timeline
        self.job_ids = array("q")
        """By key. It is 0 where the dispatch raised, and so may have made one job or none."""
        self.kinds: list[str] = []
        self.bursts: list[Burst] = []
        self.runs: dict[int, tuple[str, int]] = {}
        """The kind and key of each run whose dispatch returned."""
        self.documents: list[int] = []
        """Those whose last edit has been dispatched."""
        self.surprises: list[tuple[str, int, Exception]] = []
        """What was being started, its key, and the error at which the load gave up on it."""
        self._random = random.Random(seed)
        self._scale = scale
        self._rates = {
            kind: math.ceil(count * scale)
            for kind, count in {"plain": plain_a_second, **JOBS_A_SECOND}.items()
        }
        self._rates["metered"] = JOBS_A_SECOND["metered"]  # A smaller burst would never reach its rate.
        self._burst_ends: dict[str, list[int]] = {kind: [] for kind in self._rates}
        self._run_keys, self._bills = itertools.count(), itertools.count()
        self._keys_of_runs: dict[int, int] = {}

    async def run(self, seconds: float) -> None:
        """Each second's share goes in one burst, which keeps the budgets tight. A late one catches up."""
        began = time.monotonic()
        room = asyncio.Semaphore(MOST_RUNS_STARTING)
        starts = (
            self._order,
            self._order,
            self._spender,
            self._wanderer,
            self._counter,
            self._parcel,
            self._review,
            self._edit,
        )
        next_start = itertools.cycle(starts)
        async with asyncio.TaskGroup() as tasks:
            for second in range(int(seconds)):
                await asyncio.sleep(began + second - time.monotonic())
                for kind, count in self._rates.items():
                    if kind not in LIMITED or not await self._is_far_behind(kind):
                        await self._dispatch(kind, count)
                        self._burst_ends[kind].append(self.job_ids[-1])
                for start in itertools.islice(next_start, math.ceil(len(starts) * self._scale)):
                    await room.acquire()
                    tasks.create_task(self._noting_errors(start, next(self._run_keys), room))

    async def _noting_errors(
        self, start: Callable[[int], Awaitable[None]], key: int, room: asyncio.Semaphore
    ) -> None:
        try:
            await start(key)
        except Exception as error:
            self.surprises.append((start.__name__.lstrip("_"), key, error))
        finally:
            room.release()

    async def _is_far_behind(self, kind: str) -> bool:
        """A budget that is kept full is enough. A longer backlog would only have to be waited for."""
        ends = self._burst_ends[kind]
        if len(ends) < MOST_BURSTS_WAITING:
            return False
        with suppress(NotFound):  # The judge decides whether a failover can have lost it.
            status = await insist(soak.app.jobs.get(ends[-MOST_BURSTS_WAITING]).status)
            return bool(status.status == "pending")
        return False

    async def _dispatch(self, kind: str, count: int) -> None:
        while True:
            keys = range(len(self.kinds), len(self.kinds) + count)
            self.kinds += [kind] * count
            calls = [getattr(soak, kind).bind(key, *self._arguments(kind)) for key in keys]
            try:
                began = time.time()
                self.job_ids.extend([job.id for job in await soak.app.jobs.dispatch_many(calls)])
                self.bursts.append(Burst(keys, began, time.time()))
                return
            except DatabaseUnavailable:
                self.job_ids.extend([0] * count)
                await insist(partial(soak.app.jobs.list, limit=1))

    def _arguments(self, kind: str) -> tuple[int, ...]:
        if kind == "greet":
            return (True,)
        if kind == "ask_model":
            return self._random.randrange(4), self._random.randint(1, 3)
        if kind == "append":
            return (self._random.randrange(self._random.choice([STREAMS, BUSY_STREAMS])),)
        if kind in ("bill", "converse"):
            return (next(self._bills) // BILLS_A_PAYER,)
        return (self._random.randrange(4), self._random.randint(1, 5)) if kind == "call_provider" else ()

    async def _for_good(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call with an idempotency key, and make it again if a failover may have lost it."""
        while True:
            began = time.time()
            result = await insist(call)
            ended = time.time()
            if not self.timeline.may_be_lost(began, ended):
                return result
            await self.timeline.after_loss()

    async def _start(self, kind: str, key: int, **state: object) -> Any:
        if kind == "review":
            start = partial(soak.review.options(idempotency_key=f"{kind}:{key}").dispatch, key)
        else:
            start = partial(
                getattr(soak, kind).idempotency_key(f"{kind}:{key}").dispatch, {"key": key, **state}
            )

        async def dispatch() -> Any:
            run = await start()
            if self._keys_of_runs.setdefault(run.id, key) != key:
                raise AssertionError(f"The id {run.id} was given to two runs.")
            return run

        run = await self._for_good(dispatch)
        self.runs[run.id] = (kind, key)
        return run

    async def _order(self, key: int) -> None:
        await self._start_and_approve("order", key, tenant=key % 2)

    async def _review(self, key: int) -> None:
        await self._start_and_approve("review", key)

    async def _start_and_approve(self, kind: str, key: int, **state: object) -> None:
        pause = self._random.choice([0, 0.05, 0.3, 1])
        run = await self._start(kind, key, **state)
        await asyncio.sleep(pause)
        signal = partial(run.signal, "approval", {"of": key}, idempotency_key="approval")
        await asyncio.gather(self._for_good(signal), self._for_good(signal))

    async def _edit(self, document: int) -> None:
        for revision in range(EDITS):
            await asyncio.sleep(self._random.choice([0, 0.1, 0.2, 0.4]))
            await self._for_good(partial(soak.reindex.dispatch, document, revision))
        self.documents.append(document)

    async def _spender(self, key: int) -> None:
        await self._start("spender", key, items=list(range(soak.BRANCHES)))

    async def _wanderer(self, key: int) -> None:
        await self._start("wanderer", key)

    async def _parcel(self, key: int) -> None:
        await self._start("parcel", key)

    async def _counter(self, key: int) -> None:
        machine = await self._start("counter", key, count=0)
        sends = [partial(machine.send, "add", idempotency_key=f"add:{n}") for n in range(EVENTS)]
        await asyncio.gather(*map(self._for_good, sends))
        await self._for_good(partial(machine.send, "close", idempotency_key="close"))
