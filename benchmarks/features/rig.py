"""What the cases share. A worker has the default settings. It runs in this process, in most cases."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, NamedTuple, Unpack

import psutil

from benchmarks.harness.output import figure
from benchmarks.harness.server import clean_database
from benchmarks.harness.timing import now
from queuety_async import JobCall, Queuety, RunCall, State, StepHandler, Workflow
from queuety_async.worker.settings import WorkerOptions

NEVER_BINDS = 10**9
CALLERS = 32


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""
    is_met: bool | None = None


Case = Callable[[str], AsyncIterator[Row]]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


class Rig:
    def __init__(self, app: Queuety, dsn: str) -> None:
        self.app = app
        self.dsn = dsn
        self.calls = 0

        @app.job
        async def empty(key: int) -> None:
            self.calls += 1

        @app.job(concurrency_group="tenant:{tenant}")
        async def tenant_job(tenant: int) -> None:
            self.calls += 1

        @app.step
        async def step(state: State) -> State:
            self.calls += 1
            return {"done": self.calls}

        @app.step
        async def branch(state: State, item: int) -> int:
            return item

        self.empty, self.tenant_job, self.step, self.branch = empty, tenant_job, step, branch

    def pipeline(self, step: StepHandler[..., Any] | None = None) -> Workflow:
        workflow = self.app.workflow("pipeline")
        for _ in range(5):
            workflow = workflow.then(step or self.step)
        return workflow

    async def flush(self, **options: Unpack[WorkerOptions]) -> float:
        """Work off all that is there, and return the jobs a second."""
        start = now()
        return await self.app.worker(**options).flush() / (now() - start)

    async def drain(self, calls: Iterable[JobCall[Any]]) -> float:
        await self.app.jobs.dispatch_many(calls)
        return await self.flush()

    async def run_all(self, calls: Iterable[RunCall]) -> float:
        """Run them to their ends, and return the runs a second."""
        runs = await self.app.workflows.dispatch_many(calls)
        seconds = await timed(self.flush())
        await asyncio.gather(*(run.result(timeout=30) for run in runs))
        return len(runs) / seconds

    async def work_until(self, calls: int) -> float:
        """Work until this many more handlers have run, and return how many ran a second."""
        start, before = now(), self.calls
        async with self.app.worker():
            while self.calls < before + calls:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return (self.calls - before) / (now() - start)


@asynccontextmanager
async def rig(server_dsn: str, **options: Any) -> AsyncIterator[Rig]:
    async with clean_database(server_dsn) as dsn, Queuety(dsn, **options) as app:
        yield Rig(app, dsn)


async def start_workers(stack: AsyncExitStack, r: Rig, app: str, count: int) -> list[int]:
    """Runs `queuety work APP` in that many processes until the stack closes, and returns their ids."""
    processes: list[asyncio.subprocess.Process] = []

    async def stop() -> None:
        early = [process.returncode for process in processes if process.returncode is not None]
        for process in processes:
            with suppress(ProcessLookupError):
                process.terminate()
        await asyncio.gather(*(process.wait() for process in processes))
        assert not early, f"Workers ended before they were told to, with the codes {early}."

    stack.push_async_callback(stop)
    for _ in range(count):
        command = (sys.executable, "-m", "queuety_async", "work", app)
        process = await asyncio.create_subprocess_exec(
            *command, env=os.environ | {"QUEUETY_DSN": r.dsn}, stderr=asyncio.subprocess.DEVNULL
        )
        processes.append(process)
    async with asyncio.timeout(60):
        while len(await r.app.db.fetch("SELECT id FROM queuety.worker_status")) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    return [process.pid for process in processes]


async def timed(work: Awaitable[object]) -> float:
    start = now()
    await work
    return now() - start


async def calls_a_second(
    count: int, call: Callable[[int], Awaitable[object]], callers: int = CALLERS
) -> float:
    """Makes `call(0)`, `call(1)` and so on from several coroutines."""
    numbers = iter(range(count))

    async def caller() -> None:
        for number in numbers:
            await call(number)

    return count / await timed(asyncio.gather(*(caller() for _ in range(callers))))


def memory_mb() -> float:
    return psutil.Process().memory_info().rss / 2**20


def share(what: str, rate: float, usual: float, least: float, unit: str = "jobs/s") -> Row:
    return Row(
        what, f"{figure(rate)} {unit}, {rate / usual:.0%} of the usual", f"{least:.0%}", rate >= usual * least
    )


def per_second(what: str, rate: float) -> Row:
    return Row(what, f"{figure(rate)}/s")
