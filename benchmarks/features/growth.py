"""The same work at a usual size and at ten times that, or more."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import psutil

from benchmarks.features.rig import Row, case, memory_mb, rig, share, start_workers, timed
from benchmarks.harness.output import figure
from benchmarks.harness.server import connected
from benchmarks.harness.timing import now
from queuety_async import END, Queuety, State

JOBS = 100_000
COPY_JOB = """
INSERT INTO queuety.jobs (
    status, handler, queue, priority, max_attempts, timeout, cost_units, rate_units, payload)
SELECT 'pending', 'empty', 'default', 2, 3, 300, 1, 1, '{"key":1}' FROM generate_series(1, $1::integer)
"""
COPY_HISTORY = """
INSERT INTO queuety.finished_jobs (
    id, created_at, finished_at, status, handler, queue, priority, max_attempts,
    attempts, timeout, cost_units, rate_units, payload)
SELECT nextval('queuety.job_ids'), now(), now(), 'completed', 'empty', 'default', 2, 3, 1, 300, 1, 1,
    '{"key":1}'
FROM generate_series(1, $1::integer)
"""
COUNT_STATEMENTS = "SELECT xact_commit FROM pg_stat_database WHERE datname = 'trial'"

app = Queuety()
"""What the worker processes run."""


@app.job(name="empty")
async def _empty(key: int) -> None:
    pass


async def _usual(dsn: str) -> float:
    async with rig(dsn) as r:
        await r.app.db.fetch(COPY_JOB, JOBS + 2000)
        return await r.work_until(JOBS)


@case
async def backlog(dsn: str) -> AsyncIterator[Row]:
    usual = await _usual(dsn)
    async with rig(dsn) as r:
        await r.app.db.fetch(COPY_JOB, 2_000_000)
        before = memory_mb()
        yield share("Drain from a backlog of 2 million", await r.work_until(JOBS * 3), usual, 0.8)
        yield Row(
            "Its worker's memory grows by",
            f"{memory_mb() - before:.0f} MB",
            "flat",
            memory_mb() - before < 20,
        )
    async with rig(dsn) as r:
        await r.app.db.fetch(COPY_HISTORY, 2_000_000)
        await r.app.db.fetch(COPY_JOB, JOBS + 2000)
        yield share("Drain beside a history of 2 million", await r.work_until(JOBS), usual, 0.8)


@case
async def old_snapshot(dsn: str) -> AsyncIterator[Row]:
    usual = await _usual(dsn)
    for what, budgets in (("", {}), (", under a budget", {"default": 10**9})):
        async with rig(dsn, queue_cost_budgets=budgets) as r, connected(r.dsn) as reader:
            await r.app.db.fetch(COPY_JOB, 250_000)
            await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class")
            yield share(f"Drain 250,000 beside an old snapshot{what}", await r.flush(), usual, 0.5)


@case
async def fan_out(dsn: str) -> AsyncIterator[Row]:
    for what in ("A fan-out", "A group of children"):
        seconds = []
        for size in (10_000, 100_000):
            async with rig(dsn) as r:
                wide = r.app.workflow("wide")
                if what == "A fan-out":
                    wide = wide.for_each("items", r.branch, "results")
                else:
                    wide = wide.start_agents("items", r.app.workflow("child").then(r.step)).wait_for_agents()
                seconds.append(await timed(r.run_all([wide.bind({"items": list(range(size))})])))
        ratio = seconds[1] / seconds[0]
        yield Row(
            f"{what} of 100,000, against 10,000",
            f"{figure(seconds[1])} s, {ratio:.1f} times as long",
            "12",
            ratio <= 12,
        )


@case
async def sizes(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:

        @r.app.job
        async def echo(text: str) -> str:
            return text

        async def as_job(text: str) -> None:
            await (await echo.dispatch(text)).result()

        async def as_state(text: str) -> None:
            await (await r.pipeline().dispatch({"text": text})).result()

        async def in_fan_out(text: str) -> None:
            wide = r.app.workflow("wide").for_each("items", r.branch)
            await (await wide.dispatch({"text": text, "items": list(range(1000))})).result()

        async with r.app.worker():
            for what, trip in (
                ("A payload and result", as_job),
                ("A state through 5 steps", as_state),
                ("A state in 1,000 branches", in_fan_out),
            ):
                await trip("")
                ms = [
                    await timed(trip(os.urandom(size // 2).hex())) * 1000
                    for size in (100, 10**5, 10**6, 10**7)
                ]
                yield Row(
                    f"{what} of 100 B, 100 kB, 1 MB, 10 MB",
                    ", ".join(map(figure, ms)) + " ms",
                    "in proportion",
                    ms[3] < ms[2] * 15,
                )


@case
async def payloads(dsn: str) -> AsyncIterator[Row]:
    """Payloads of these sizes come with the claim."""
    rates = []
    for size, count in ((500, 20_000), (5000, 10_000), (50_000, 2000)):
        async with rig(dsn, queue_cost_budgets={"default": 10**9}) as r:

            @r.app.job
            async def take(text: str) -> None:
                pass

            rates.append(await r.drain(take.bind(os.urandom(size // 2).hex()) for _ in range(count)))
    yield Row(
        "Drain payloads of 500 B, 5 kB and 50 kB, under a budget",
        ", ".join(map(figure, rates)) + " jobs/s",
        "in proportion",
        rates[2] > rates[1] / 15,
    )


@case
async def workers(dsn: str) -> AsyncIterator[Row]:
    rates = []
    for count in (1, 2, 4, 16):
        async with rig(dsn, queue_cost_budgets={"default": 100}) as r, AsyncExitStack() as stack:
            await start_workers(stack, r, f"{__name__}:app", count)
            jobs = await r.app.jobs.dispatch_many(map(r.empty.bind, range(JOBS)))
            rates.append(len(jobs) / await timed(jobs[-1].result()))
    measured = ", ".join(map(figure, rates)) + " jobs/s"
    yield Row(
        "1, 2, 4 and 16 workers on one budget of 100", measured, "half the best", min(rates) >= max(rates) / 2
    )


@case
async def idle(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r, AsyncExitStack() as stack, connected(dsn) as admin:
        [pid] = await start_workers(stack, r, f"{__name__}:app", 1)
        await asyncio.sleep(11)  # PostgreSQL can take ten seconds to count what went before
        before = await admin.fetchval(COUNT_STATEMENTS)
        await asyncio.sleep(15)
        rate = (await admin.fetchval(COUNT_STATEMENTS) - before) / 15
        memory = psutil.Process(pid).memory_info().rss / 2**20
    yield Row("An idle worker sends", f"{rate:.1f} statements/s", "2", rate < 2)
    yield Row("An idle worker takes", f"{memory:.0f} MB", "60 MB", memory < 60)
    command = (sys.executable, "-m", "queuety_async", "--help")
    start = now()
    await (await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)).wait()
    yield Row("`queuety --help`", f"{now() - start:.2f} s", "0.3 s", now() - start < 0.3)


@case
async def waiters(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r, connected(dsn) as admin:
        jobs = await r.app.jobs.dispatch_many(map(r.empty.bind, range(10_000)))
        results = asyncio.gather(*(job.result() for job in jobs))
        await asyncio.sleep(2)
        before = await admin.fetchval(COUNT_STATEMENTS)
        await asyncio.sleep(5)
        rate = (await admin.fetchval(COUNT_STATEMENTS) - before) / 5
        seconds = await timed(asyncio.gather(r.flush(), results))
    yield Row(
        "10,000 `result()` waiters",
        f"{rate:.1f} statements/s; all answered {seconds:.2f} s after a worker starts",
        "no storm",
        rate < 10,
    )


@case
async def waiting_runs(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        usual = await r.run_all([r.pipeline().bind()] * 10_000)
    async with rig(dsn) as r:
        waiting = r.app.workflow("waiting").wait_for_signal("go", timeout=86_400).bind()
        machine = r.app.machine("idle").state("idle").after(86_400, "idle").bind()
        await r.app.workflows.dispatch_many([waiting] * 50_000)
        await r.app.machines.dispatch_many([machine] * 50_000)
        rate = await r.run_all([r.pipeline().bind()] * 10_000)
    yield share("Steps beside 100,000 waiting runs and machines", rate * 5, usual * 5, 0.9, "steps/s")


@case
async def long_loop(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        times: list[float] = []

        @r.app.step
        async def again(state: State) -> State:
            times.append(now())
            return {"n": len(times), "_next_step": END if len(times) > 10_000 else "again"}

        await r.run_all([r.app.workflow("loop").then(again).bind()])
    early, late = (times[510] - times[10]) * 2, (times[-1] - times[-501]) * 2
    yield Row(
        "Step 10 of a loop, and step 10,000", f"{early:.2f} and {late:.2f} ms", "the same", late < early * 1.2
    )
