"""What budgets, fairness and guardrails cost."""

import asyncio
from collections.abc import AsyncIterator
from statistics import median

from benchmarks.features.rig import NEVER_BINDS, Row, case, rig, share, timed
from benchmarks.harness.output import figure
from benchmarks.harness.timing import now

JOBS = 50_000


@case
async def budgets(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        plain = await r.drain(map(r.empty.bind, range(JOBS)))
    async with rig(
        dsn, queue_cost_budgets={"default": NEVER_BINDS}, group_cost_budgets={"tenant:0": NEVER_BINDS}
    ) as r:
        rate = await r.drain([r.tenant_job.bind(0)] * JOBS)
    yield share("Drain under a queue's and a group's budget", rate, plain, 0.7)
    async with rig(dsn, group_cost_budgets={"tenant:*": NEVER_BINDS}) as r:
        rate = await r.drain(r.tenant_job.bind(n % 1000) for n in range(JOBS))
    yield share("Drain with 1,000 tenants on a pattern", rate, plain, 0.5)


@case
async def guardrails(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        plain = await r.run_all([r.pipeline().bind()] * 10_000)
    async with rig(dsn) as r:
        guarded = r.pipeline().max_transitions(9).max_for_each_items(9).max_state_bytes(999)
        rate = await r.run_all([guarded.max_cost_units(9).max_started_workflows(9).bind()] * 10_000)
    yield share("Steps under all five guardrails", rate * 5, plain * 5, 0.9, "steps/s")


@case
async def neighbour(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn, group_cost_budgets={"tenant:*": 2}) as r:
        release = asyncio.Event()

        @r.app.job(concurrency_group="tenant:full")
        async def hold() -> None:
            await release.wait()

        await r.app.jobs.dispatch_many([hold.bind()] * 300_000)
        async with r.app.worker() as worker:
            await asyncio.sleep(0.5)
            seconds = [await timed((await r.tenant_job.dispatch(n)).result()) for n in range(20)]
            worker.stop()
            release.set()
    what = "A tenant's job, behind 300,000 of a full tenant"
    yield Row(
        what, f"done in {figure(max(seconds) * 1000)} ms, the worst of 20", "250 ms", max(seconds) < 0.25
    )


@case
async def many_tenants(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn, group_cost_budgets={"tenant:*": 2}) as r:
        order: list[int] = []

        @r.app.job(concurrency_group="tenant:{tenant}")
        async def note(tenant: int) -> None:
            order.append(tenant)

        await r.app.jobs.dispatch_many(note.bind(n // 3) for n in range(30_000))
        seconds = await timed(r.flush())
        [(claims,)] = await r.app.db.fetch("SELECT last_value FROM queuety.claims")
    served, each = len(set(order[:10_100])), seconds / claims * 1000
    yield Row("10,000 tenants: served within the first 10,100 jobs", f"{served:,}", "all", served == 10_000)
    yield Row("10,000 tenants: an exchange, with its 50 jobs", f"{figure(each)} ms", "a few ms", each < 10)


@case
async def ramp(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        everyone = asyncio.Barrier(101)

        @r.app.job
        async def light() -> None:
            await everyone.wait()

        await r.app.jobs.dispatch_many([light.bind()] * 100)
        start = now()
        async with r.app.worker():
            await everyone.wait()
            seconds = now() - start
    yield Row("The last of a new handler's 100 jobs starts", f"{seconds:.3f} s", "0.1 s", seconds < 0.1)


@case
async def heavy(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn, group_cost_budgets={"shared": 10}) as r:

        @r.app.job(concurrency_group="shared")
        async def light() -> None:
            await asyncio.sleep(0.02)

        @r.app.job(queue="other", concurrency_group="shared", cost_units=10)
        async def whole() -> float:
            return now()

        await r.app.jobs.dispatch_many([light.bind()] * 5000)
        async with r.app.worker():
            await asyncio.sleep(0.5)
            waits = [-now() + await (await whole.dispatch()).result() for _ in range(20)]
    what = "A job that needs a whole budget starts, amid 20 ms jobs"
    yield Row(what, f"after {figure(median(waits) * 1000)} ms", "as they end", max(waits) < 0.1)
