"""What keys and batches cost: idempotency keys, `unique`, `debounce`, `ordered_by` and `app.batch`."""

from collections.abc import AsyncIterator

from benchmarks.features.rig import Row, calls_a_second, case, rig, share
from benchmarks.harness.output import figure
from queuety_async import Debounce

DISPATCHES = 10_000
JOBS = 30_000
KEYS = 1000


@case
async def dispatch_keys(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        flow = r.app.workflow("one").then(r.step)
        plain = await calls_a_second(DISPATCHES, lambda _: flow.dispatch())
        keyed = await calls_a_second(DISPATCHES, lambda n: flow.idempotency_key(str(n)).dispatch())
        yield share("Runs dispatched with a key", keyed, plain, 0.5, "runs/s")

        unique = r.empty.options(unique=True)
        debounced = r.app.job(r.empty.function, name="debounced", debounce=Debounce(30, key="doc:{key}"))
        plain = await calls_a_second(DISPATCHES, r.empty.dispatch)
        for what, call in (
            ("Jobs dispatched with `unique`", unique.dispatch),
            ("Jobs dispatched with `debounce`, over 1,000 keys", lambda n: debounced.dispatch(n % KEYS)),
        ):
            yield share(what, await calls_a_second(DISPATCHES, call), plain, 0.5)


async def ordered_jobs_a_second(dsn: str, keys: int, jobs: int = JOBS) -> float:
    async with rig(dsn) as r:
        ordered = r.app.job(r.empty.function, name="ordered", ordered_by="customer:{key}")
        return await r.drain(ordered.bind(n % keys) for n in range(jobs))


async def items_a_second(dsn: str, items: int = JOBS) -> float:
    async with rig(dsn) as r:

        @r.app.batch(size=100, wait=0.5)
        async def double(numbers: list[int]) -> list[int]:
            r.calls += len(numbers)
            return [2 * number for number in numbers]

        await r.app.jobs.dispatch_many(map(double.bind, range(items)))
        return await r.work_until(items)


@case
async def ordered_and_batches(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        plain = await r.drain(map(r.empty.bind, range(JOBS)))
    yield Row("A plain drain", f"{figure(plain)} jobs/s")
    yield share("Drain with `ordered_by` over 1,000 keys", await ordered_jobs_a_second(dsn, KEYS), plain, 0.5)
    yield share("Items in batches of 100", await items_a_second(dsn), plain, 1, "items/s")
