"""The workloads, each written once for all systems. This module runs in the client's process."""

import asyncio
import random
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from statistics import median
from typing import NamedTuple, TypedDict

import asyncpg

from benchmarks.harness.child import Child, child
from benchmarks.harness.ledger import WrongResult, check_ran_once, most_at_once
from benchmarks.harness.ports import free_port
from benchmarks.harness.timing import now, peak_memory_mb, percentile, seen
from benchmarks.peers.interface import LIMIT, STEPS, Settings, load
from benchmarks.peers.trial import Trial

BACKLOG = 100_000
BULK = 1000
WIDTH = 1000
SECONDS = 2  # How long a workload with no fixed size goes on.


class Sample(TypedDict):
    value: float
    p99_ms: float | None
    memory_mb: float


def _sample(value: float, memory_mb: float, seconds: Sequence[float] = ()) -> Sample:
    return Sample(
        value=value, p99_ms=percentile(seconds, 99) * 1000 if seconds else None, memory_mb=memory_mb
    )


async def _work_off(trial: Trial, calls: int, done: str) -> float:
    """Handler calls a second, from the worker's start until `done` is seen."""
    await trial.watcher.execute("ANALYZE")
    worker = await trial.start_worker()
    await worker.call("reach", calls)
    # Not `answered`: proving a table empty means passing every dead row, which takes tens of milliseconds.
    return calls / ((await seen(trial.watcher, done, every=0.002)).asked - trial.started_at)


async def drain(trial: Trial, job: str, backlog: int) -> Sample:
    for first in range(0, backlog, BULK):
        await trial.client.dispatch_many(job, range(first, first + BULK))
    rate = await _work_off(trial, backlog, trial.system.NO_JOBS_LEFT)
    await trial.verify_jobs(backlog)
    return _sample(rate, trial.worker_memory_mb)


def _pipeline(trial: Trial) -> str:
    """The peers have one way to write it, as a function. Queuety has three."""
    return str(trial.settings.get("pipeline", "pipeline"))


async def steps(trial: Trial) -> Sample:
    runs = trial.settings["runs"]
    await asyncio.gather(*(trial.client.start(_pipeline(trial), run * STEPS, 0) for run in range(runs)))
    rate = await _work_off(trial, runs * STEPS, f"SELECT ({trial.system.COUNT_COMPLETED_RUNS}) >= {runs}")
    await trial.verify(runs * STEPS, trial.system.COUNT_COMPLETED_RUNS, runs)
    return _sample(rate, trial.worker_memory_mb)


async def dispatch(trial: Trial, coroutines: int, size: int) -> Sample:
    """Dispatches with no worker running. A worker then runs the jobs, off the clock, to check them."""
    client = trial.client
    seconds = array("d")
    firsts = iter(range(0, BACKLOG, size))

    async def send() -> None:
        while (sent_at := now()) < start + SECONDS and (first := next(firsts, None)) is not None:
            if size == 1:
                await client.dispatch(first)
            else:
                await client.dispatch_many("empty", range(first, first + size))
            seconds.append(now() - sent_at)

    start = now()
    await asyncio.gather(*(send() for _ in range(coroutines)))
    sent = len(seconds) * size
    sample = _sample(sent / (now() - start), peak_memory_mb(), seconds)
    await trial.watcher.execute("ANALYZE")
    await trial.start_worker()
    await trial.verify_jobs(sent)
    return sample


async def _when_idle(measure: Callable[[int], Awaitable[float]]) -> list[float]:
    """What `measure(0)`, `measure(1)` and so on return."""
    seconds: list[float] = []
    deadline = now() + SECONDS
    while now() < deadline:
        seconds.append(await measure(len(seconds)))
    return seconds


async def _expect(worker: Child, calls: int) -> None:
    """Has the worker reply once `calls` handlers have started, and lets it fall idle meanwhile."""
    worker.ask("reach", calls)
    await _fall_idle()


async def _fall_idle() -> None:
    await asyncio.sleep(random.uniform(0.005, 0.015))  # Uneven, so as not to keep step with a poll.


def _latency(trial: Trial, seconds: list[float]) -> Sample:
    return _sample(median(seconds) * 1000, trial.worker_memory_mb, seconds)


async def latency(trial: Trial) -> Sample:
    [worker] = await trial.start_idle_workers(1)

    async def until_start(key: int) -> float:
        await _expect(worker, key + 1)
        start = now()
        await trial.client.dispatch(key)
        return float(await worker.reply() - start)

    seconds = await _when_idle(until_start)
    await trial.verify_jobs(len(seconds))
    return _latency(trial, seconds)


async def _time_run(trial: Trial, workflow: str, first: int, width: int, calls: int) -> float:
    """Seconds from the start of a run until its end is seen."""
    [worker] = trial.workers
    await _expect(worker, first + calls)
    start = now()
    run_id = await trial.client.start(workflow, first, width)
    await worker.reply()
    return (await seen(trial.watcher, trial.system.RUN_COMPLETED, run_id)).answered - start


async def run_latency(trial: Trial) -> Sample:
    await trial.start_idle_workers(1)
    seconds = await _when_idle(lambda index: _time_run(trial, _pipeline(trial), index * STEPS, 0, STEPS))
    await trial.verify(len(seconds) * STEPS, trial.system.COUNT_COMPLETED_RUNS, len(seconds))
    return _latency(trial, seconds)


async def spread_and_join(trial: Trial, workflow: str) -> Sample:
    """The first run that a worker sees."""
    await trial.start_idle_workers(1)
    seconds = await _time_run(trial, workflow, 0, WIDTH, WIDTH + 1)
    # With children, each call stands for a run: a child's step, or its parent's join.
    runs = WIDTH + 1 if workflow == "children" else 1
    await trial.verify(WIDTH + 1, trial.system.COUNT_COMPLETED_RUNS, runs)
    return _sample(WIDTH / seconds, trial.worker_memory_mb)


async def limit(trial: Trial) -> Sample:
    """The share of the slots' time that handlers filled, by their own clocks, while jobs waited."""
    jobs = 1500
    await trial.start_idle_workers(2)
    await trial.client.dispatch_many("limited", range(jobs))
    await trial.verify_jobs(jobs)
    if (most := most_at_once(trial.spans)) > LIMIT:
        raise WrongResult(f"{most} jobs ran at once under a limit of {LIMIT}.")
    starts = sorted(start for start, _ in trial.spans)
    first, last = starts[0], starts[-1]
    use = sum(max(0, min(end, last) - max(start, first)) for start, end in trial.spans) / (
        LIMIT * (last - first)
    )
    return _sample(use * 100, trial.worker_memory_mb)


async def through_ingress(is_one_at_a_time: bool, settings: Settings) -> Sample:
    """`run_latency` or `steps` for Restate, whose callers are answered when their runs have ended."""
    from benchmarks.peers.systems import restate  # Only the peers' environment has its packages.

    async with AsyncExitStack() as stack:
        worker, port = await stack.enter_async_context(child("benchmarks.peers.worker")), free_port()
        await worker.call("start", "restate", str(port), settings)
        ingress = await stack.enter_async_context(restate.server(port, settings))
        count = 1 if is_one_at_a_time else settings["callers"]
        callers = [await stack.enter_async_context(restate.caller(ingress)) for _ in range(count)]

        async def time_run(index: int) -> float:
            await _fall_idle()
            start = now()
            await callers[0].run(index * STEPS)
            return now() - start

        async def run_all(caller: restate.Caller, firsts: Iterator[int]) -> None:
            for first in firsts:
                await caller.run(first)

        if is_one_at_a_time:
            seconds = await _when_idle(time_run)
            runs, value = len(seconds), median(seconds) * 1000
        else:
            runs, seconds, start = settings["runs"], [], now()
            firsts = iter(range(0, runs * STEPS, STEPS))
            await asyncio.gather(*(run_all(caller, firsts) for caller in callers))
            value = runs * STEPS / (now() - start)
        report = await worker.call("report")
        check_ran_once(report["keys"], runs * STEPS)
        return _sample(value, report["memory_mb"], seconds)


class Workload(NamedTuple):
    title: str
    unit: str
    target: float  # How many times better than the best peer Queuety is to be.
    run: Callable[[Trial], Awaitable[Sample]]
    cloud_target: float | None = None  # A lower one, where slow commits leave little to gain.

    def target_on(self, set_up: str) -> float:
        return (set_up == "cloud" and self.cloud_target) or self.target

    def cost(self, value: float) -> float:
        """Time taken, or slots wasted: less is better, and ratios are of these."""
        return 100 - value if self.unit == "%" else 1 / self.speed(value)

    def speed(self, value: float) -> float:
        return 1 / value if self.unit == "ms" else value


WORKLOADS = {
    "drain": Workload("Drain a backlog", "jobs/s", 3, partial(drain, job="empty", backlog=BACKLOG)),
    "tenants": Workload(
        "Drain 2 kB jobs of 1,000 tenants", "jobs/s", 2, partial(drain, job="order", backlog=BACKLOG // 2)
    ),
    "dispatch-32": Workload(
        "Dispatch, 32 coroutines", "jobs/s", 20, partial(dispatch, coroutines=32, size=1)
    ),
    "dispatch-1": Workload(
        "Dispatch, 1 coroutine", "jobs/s", 1.6, partial(dispatch, coroutines=1, size=1), cloud_target=1.1
    ),
    "bulk": Workload("Dispatch, 1,000 at a time", "jobs/s", 3, partial(dispatch, coroutines=1, size=BULK)),
    "latency": Workload("Dispatch to handler start, p50", "ms", 2, latency, cloud_target=1.2),
    "limit": Workload("Use of a budget of 12 by 2 workers", "%", 2, limit),
    "steps": Workload("Steps of 5-step workflows", "steps/s", 15, steps),
    "run-latency": Workload("One 5-step workflow, p50", "ms", 1.2, run_latency),
    "fan-out": Workload(
        "1,000 branches, and join", "branches/s", 10, partial(spread_and_join, workflow="fan_out")
    ),
    "children": Workload(
        "1,000 children, and join", "children/s", 30, partial(spread_and_join, workflow="children")
    ),
    "function-steps": Workload("Steps of 5-step functions", "steps/s", 10, steps),
    "function-jobs": Workload("The same, each an admitted job", "calls/s", 5, steps),
    "function-latency": Workload("One function of 5 steps, p50", "ms", 2, run_latency, cloud_target=1.3),
}


async def measure(workload: str, name: str, settings: Settings, dsn: str, worker_dsn: str) -> Sample:
    if name == "restate":
        return await through_ingress(WORKLOADS[workload].run is run_latency, settings)
    system = load(name)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(system.connect(dsn, settings))
        watcher = await asyncpg.connect(dsn)
        stack.push_async_callback(watcher.close)
        return await WORKLOADS[workload].run(
            Trial(name, system, settings, client, watcher, worker_dsn, stack)
        )
