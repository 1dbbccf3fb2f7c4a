"""What work takes of a database: connections, WAL and disk. And 50 workers on one provider's limits."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.features import metered
from benchmarks.features.rig import NEVER_BINDS, Rig, Row, case, rig, start_workers
from benchmarks.harness.ledger import most_at_once
from benchmarks.harness.output import figure
from benchmarks.harness.server import connected
from benchmarks.harness.timing import now
from queuety_async import Queuety, Rate, State, current

COUNT = 10_000
WAL_POSITION = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
COUNT_CONNECTIONS = """
SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'
"""
# What a table of finished work keeps. The tables of unfinished work use their space again.
KEPT_BYTES = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace = 'queuety'::regnamespace AND relkind = 'r' AND relname NOT IN ('jobs', 'open_charges')
"""

WORKERS = 50
AT_ONCE = 100
BURST_SECONDS = 8
PROVIDERS = {"slow": (80, 1.0), "quick": (400, 0.2)}
"""The calls that each allows a second, and the seconds that one takes."""

app = Queuety(
    group_cost_budgets=dict.fromkeys(PROVIDERS, AT_ONCE),
    group_rate_limits={name: Rate(calls, per=1) for name, (calls, _) in PROVIDERS.items()},
)
"""What the worker processes run."""


async def _call(provider: str) -> tuple[float, float]:
    start = now()
    await asyncio.sleep(PROVIDERS[provider][1])
    return start, now()


@app.job(name="as_job", uses={"{provider}": 1})
async def _as_job(provider: str) -> tuple[float, float]:
    return await _call(provider)


@app.job(name="with_permit")
async def _with_permit(provider: str) -> tuple[float, float]:
    async with app.permit(uses={provider: 1}):
        return await _call(provider)


async def _jobs(r: Rig) -> None:
    await r.drain(map(r.empty.bind, range(COUNT)))


async def _steps(r: Rig) -> None:
    await r.run_all([r.pipeline().bind()] * (COUNT // 5))


async def _function_steps(r: Rig) -> None:
    @r.app.durable
    async def five_steps() -> None:
        for number in range(5):
            await current().step("step", number.bit_length)

    await r.run_all([five_steps.bind()] * (COUNT // 5))


async def _branches(work: Callable[[Queuety], Awaitable[None]], r: Rig) -> None:
    @r.app.step
    async def ask(state: State, item: int) -> None:
        await work(r.app)

    flow = r.app.workflow("fan-out").max_tree_spend(NEVER_BINDS).for_each("items", ask).account("tenant:acme")
    await r.run_all([flow.bind({"items": list(range(COUNT))})])


@case
async def storage(dsn: str) -> AsyncIterator[Row]:
    for what, work in {
        "A job": _jobs,
        "A step of a 5-step workflow": _steps,
        "A `step()` of a 5-step function": _function_steps,
        "A branch": partial(_branches, metered.do_nothing),
        "A branch that charges and settles": partial(_branches, metered.charge_and_settle),
        "A branch that takes a permit with spend": partial(_branches, metered.take_permit),
    }.items():
        async with rig(dsn, **metered.LIMITS) as r, connected(r.dsn) as admin:
            before = [await admin.fetchval(query) for query in (WAL_POSITION, KEPT_BYTES)]
            working, connections = asyncio.ensure_future(work(r)), 0
            while not (await asyncio.wait([working], timeout=0.05))[0]:
                connections = max(connections, await admin.fetchval(COUNT_CONNECTIONS) - 1)
            await working
            wal, kept = [await admin.fetchval(query) for query in (WAL_POSITION, KEPT_BYTES)]
        sizes = f"{figure((wal - before[0]) / COUNT)} B of WAL, {figure((kept - before[1]) / COUNT)} B kept"
        yield Row(what, f"{sizes}, {connections} connections")


async def _burst(r: Rig, job: str, provider: str, seconds: int) -> tuple[float, int]:
    """Dispatches so many seconds' worth of calls. Returns the calls a second, and the most at once."""
    allowed, call_seconds = PROVIDERS[provider]
    await asyncio.sleep(1)  # The calls of the burst before leave the rate's window.
    calls = (r.app.jobs.dispatch(job, {"provider": provider}) for _ in range(seconds * allowed))
    spans = await asyncio.gather(*(each.result() for each in await asyncio.gather(*calls)))
    starts = sorted(start for start, _ in spans)
    # At best, the last window's calls start as it opens, in as many waves as the budget needs.
    shortest = seconds - 1 + (math.ceil(allowed / AT_ONCE) - 1) * call_seconds
    return allowed * shortest / (starts[-1] - starts[0]), most_at_once(spans)


@case
async def fifty_workers(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r, AsyncExitStack() as stack, connected(r.dsn) as admin:
        before = await admin.fetchval(COUNT_CONNECTIONS)
        await start_workers(stack, r, f"{__name__}:app", WORKERS)
        for how, job in (("as jobs", "as_job"), ("with permits", "with_permit")):
            # Fifty new connections compile their functions in the first burst, which has a row of its own.
            for provider, which in (("quick", "their first calls"), ("quick", "calls"), ("slow", "calls")):
                allowed, call_seconds = PROVIDERS[provider]
                rate, most = await _burst(r, job, provider, BURST_SECONDS)
                connections = (await admin.fetchval(COUNT_CONNECTIONS) - before) / WORKERS
                yield Row(
                    f"{WORKERS} workers make {which} of {call_seconds:g} s {how}",
                    f"{figure(rate)} calls/s, at most {most} at once, {connections:.1f} connections each",
                    f"90% of {allowed}/s, and {AT_ONCE} at once",
                    most <= AT_ONCE and rate >= 0.9 * allowed,
                )
