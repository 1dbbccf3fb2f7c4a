"""Mixed work goes on for two years on default settings, and the database stops growing."""

import asyncio
import itertools
from datetime import timedelta

import pytest

from queuety_async import Abort, Debounce, Queuety, Rate, RetryLater, current

ROUNDS = 73
ROUND = timedelta(days=10)
LONGEST_RETENTION = timedelta(days=400)
ALL_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
KEY_TABLES = {"workflow_dispatch_keys", "credit_keys"}


@pytest.fixture
def queuety_app():
    return Queuety(group_cost_budgets={"tenant:*": 2}, group_rate_limits={"tenant:*": Rate(1000, per=60)})


class Business:
    """A little of everything. Each round is for a new tenant, with limits that no earlier run had."""

    def __init__(self, app):
        self.app = app
        serial = itertools.count(1)

        async def spend():
            await current().charge(1)
            await current().emit("chunk")

        async def store_things():
            context = current()
            await spend()
            await context.progress(0.5)
            await context.checkpoint("key", lambda: 1)
            await context.put_artifact("artifact", 1)

        @app.job(concurrency_group="tenant:{tenant}")
        async def job(tenant: int) -> None:
            await store_things()
            if tenant not in throttled:
                throttled.add(tenant)
                raise RetryLater(0, pause="group")

        @app.job
        async def broken() -> None:
            raise Abort("no")

        @app.step
        async def step(state):
            await store_things()

        @app.step
        async def breaks(state):
            raise Abort("no")

        @app.step
        async def branch(state, item):
            await store_things()

        @app.step
        async def act(state, event):
            await store_things()
            await self.child.max_tree_spend(100 + next(serial)).dispatch()
            await job.dispatch(0)

        @app.step
        async def start_over(state):
            await self.relay.dispatch()

        @app.job(ordered_by="tenant:{tenant}")
        async def in_order(tenant: int) -> None:
            async with app.permit(uses={f"tenant:{tenant}": 1}, spend=2) as permit:
                permit.settle(spend=1)

        @app.job(debounce=Debounce(30))
        async def debounced(tenant: int) -> None: ...

        @app.batch(size=2)
        async def batched(tenants: list[int]) -> None: ...

        @app.durable
        async def function(tenant: int) -> None:
            await current().step("spend", spend)
            await asyncio.gather(in_order(tenant), in_order(tenant), batched(tenant))
            await debounced.dispatch(tenant)

        @app.durable
        async def for_ever() -> None:
            await function(0)
            await asyncio.sleep(86_400)
            for_ever.start_over()

        throttled = {0}
        self.function, self.for_ever = function, for_ever
        self.job, self.broken = job, broken
        self.child = app.workflow("child").then(step)
        self.fails = app.workflow("fails").then(breaks)
        self.cancelled = app.workflow("cancelled").then(step, compensate=step).wait_for_signal("never")
        self.report = app.workflow("report").for_each("items", branch).run_workflow(self.child)
        self.relay = app.workflow("relay").max_tree_spend(10**9).then(step).delay(3600).then(start_over)
        self.loop = (
            app.workflow("loop")
            .start_workflows("items", self.child, "ids", name="start")
            .wait_for_workflows("ids")
            .wait_for_signal("again")
            .repeat_until("start", "done")
        )
        self.machine = app.machine("account").state("open").action(act).on("poke", "open")
        app.schedule("nightly", self.child.bind(), every=timedelta(days=1))

    async def open(self):
        await self.relay.dispatch()
        await self.for_ever.dispatch()
        self.looping = await self.loop.dispatch({"items": [1, 2]})
        self.account = await self.machine.dispatch()

    async def work(self, tenant):
        with self.app.acting_for("customer", tags={"tenant": str(tenant)}):
            first = await self.job.dispatch(tenant)
            await self.job.options(after=first.id, unique="second").dispatch(tenant)
            await (await self.job.options(delay=60).dispatch(tenant)).cancel()
            await self.broken.dispatch()
            await self.fails.dispatch()
            await self.function.dispatch(tenant)
            await (
                self.report.max_spend(100 + tenant).idempotency_key(f"r{tenant}").dispatch({"items": [1, 2]})
            )
            cancelled = await self.cancelled.dispatch()
        await self.looping.signal("again")
        await self.account.send("poke")
        await self.app.worker().flush()
        await cancelled.cancel()
        await self.app.worker().flush()


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_no_table_grows_but_for_failures_and_idempotency_keys(app, env, conn):
    business = Business(app)
    await business.open()
    tables = {name for (name,) in await conn.fetch(ALL_TABLES)} - KEY_TABLES
    sizes = {table: [] for table in tables}
    failures = 0
    for tenant in range(1, ROUNDS + 1):
        await business.work(tenant)
        await env.advance(ROUND)
        await app.worker().flush()
        # Failures stay for good. Once that is seen they are purged, so that they can't hide other growth.
        if tenant % 2 == 0:
            failures += await app.workflows.purge(status="failed") + await app.jobs.purge(status="buried")
            for table in tables:
                sizes[table].append(await conn.fetchval(f"SELECT count(*) FROM {table}"))

    assert failures == 2 * (ROUNDS - 1)
    settled = LONGEST_RETENTION // ROUND // 2 + 2
    half = (len(sizes["runs"]) + settled) // 2
    growing = {
        table: counts for table, counts in sizes.items() if min(counts[half:]) > min(counts[settled:half])
    }
    assert growing == {}
    assert (await business.account.status()).budget.transitions == ROUNDS
    assert (await business.looping.status()).status == "waiting_for_signal"
    assert len(await app.workflows.list(name="relay", status="running")) == 1
