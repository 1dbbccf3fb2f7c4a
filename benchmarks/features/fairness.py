"""What many groups, handlers and queues do to the order of jobs, and to the work that is free to run."""

import asyncio
from collections.abc import AsyncIterator
from statistics import median

from benchmarks.features.rig import Row, case, rig, share
from benchmarks.harness.output import figure
from benchmarks.harness.timing import now
from queuety_async import Rate

JOBS = 30_000


@case
async def urgent_first(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn, group_cost_budgets={"tenant:*": 1}) as r:
        order: list[bool] = []

        @r.app.job(concurrency_group="tenant:{tenant}", priority="high")
        async def urgent(tenant: int) -> None:
            order.append(True)
            await asyncio.sleep(0.05)

        @r.app.job(priority="low")
        async def backlog() -> None:
            order.append(False)

        await r.app.jobs.dispatch_many([*[backlog.bind()] * 5000, *map(urgent.bind, range(1000))])
        # Without the memory ramp, which would let the known handler pass the one that is being learned.
        await r.flush(concurrency=500, system_memory_awareness=False)
    passed = order[: len(order) - order[::-1].index(True)].count(False)
    yield Row("Low jobs that start ahead of urgent ones of 1,000 groups", str(passed), "0", passed == 0)


@case
async def beside_paused(dsn: str) -> AsyncIterator[Row]:
    rates = []
    for paused in (0, 2000):
        async with rig(dsn) as r:
            await r.app.groups.pause("tenant:*")
            await r.app.jobs.dispatch_many(map(r.tenant_job.bind, range(paused)))
            rates.append(await r.drain([r.empty.options(concurrency_group="unpaused").bind(0)] * JOBS))
    yield share("A free group beside 2,000 paused ones", rates[1], rates[0], 0.8)


@case
async def behind_rates(dsn: str) -> AsyncIterator[Row]:
    tenants = 20_000
    async with rig(dsn, group_rate_limits={"tenant:*": Rate(1, per=3600)}) as r:
        await r.app.jobs.dispatch_many(r.tenant_job.bind(n // 2) for n in range(2 * tenants))
        async with r.app.worker():
            while r.calls < tenants:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            waits = []
            for tenant in range(tenants, tenants + 20):
                await asyncio.sleep(0.1)
                start = now()
                await (await r.tenant_job.dispatch(tenant)).result()
                waits.append(now() - start)
    measured = f"done in {figure(median(waits) * 1000)} ms, and {figure(max(waits) * 1000)} at worst"
    yield Row("A new tenant behind 20,000 that a rate holds", measured, "100 ms", max(waits) < 0.1)


async def drain_spread_over(dsn: str, handlers: int, queues: int) -> float:
    async with rig(dsn) as r:
        jobs = [r.app.job(r.empty.function, name=f"handler{n}") for n in range(handlers)]
        kinds = [job.options(queue=f"queue{n}") for job in jobs for n in range(queues)]
        return await r.drain(kinds[n % len(kinds)].bind(n) for n in range(JOBS))


@case
async def many_lanes(dsn: str) -> AsyncIterator[Row]:
    for what, many, few in (("500 handlers", (500, 1), (5, 1)), ("200 queues", (1, 200), (1, 5))):
        rate, usual = await drain_spread_over(dsn, *many), await drain_spread_over(dsn, *few)
        yield share(f"Drain with {what}, against 5", rate, usual, 0.6)
