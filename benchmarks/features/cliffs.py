"""The newer features at their usual size, and at ten times that."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from benchmarks.features import keys, metered
from benchmarks.features.rig import NEVER_BINDS, Row, calls_a_second, case, rig, share


async def _branches(work: Callable[..., Awaitable[None]], dsn: str, size: int) -> float:
    return await metered.branches_a_second(dsn, work, "tenant:acme", size)


async def _ordered(dsn: str, size: int) -> float:
    return await keys.ordered_jobs_a_second(dsn, size, 20_000)


async def _permits_of_accounts(dsn: str, size: int) -> float:
    async with rig(dsn, **metered.LIMITS) as r:

        async def call(number: int) -> None:
            with r.app.acting_for(f"tenant:{number % size}"):
                await metered.take_permit(r.app)

        return await calls_a_second(5000, call)


async def _permits_of_callers(dsn: str, size: int) -> float:
    async with rig(dsn, **metered.LIMITS) as r:
        return await calls_a_second(5000, lambda _: metered.take_permit(r.app), size)


async def _tenants(dsn: str, size: int) -> float:
    async with rig(dsn, group_cost_budgets={"tenant:*": 3, "model": NEVER_BINDS}) as r:
        ask = r.app.job(r.empty.function, name="ask", uses={"tenant:{key}": 1, "model": 1})
        return await r.drain(ask.bind(n % size) for n in range(20_000))


@case
async def cliffs(dsn: str) -> AsyncIterator[Row]:
    for what, size, rate in (
        ("branches that charge", 3000, partial(_branches, metered.charge_and_settle)),
        ("branches that take permits", 2000, partial(_branches, metered.take_permit)),
        ("branches that store checkpoints", 3000, partial(_branches, metered.checkpoint)),
        ("accounts that take permits", 500, _permits_of_accounts),
        ("callers of permits, under a budget of 100", 100, _permits_of_callers),
        ("tenants with two groups a job", 1000, _tenants),
        ("keys of `ordered_by`", 1000, _ordered),
        ("items of batches", 10_000, keys.items_a_second),
    ):
        usual, larger = await rate(dsn, size), await rate(dsn, 10 * size)
        yield share(f"{10 * size:,} {what}, against {size:,}", larger, usual, 0.5, "a second")
