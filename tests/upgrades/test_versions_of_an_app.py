"""What is in force while two versions of an app declare different things."""

from contextlib import AsyncExitStack
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queuety_async import Allowance, Queuety, Rate
from queuety_async.declarations.decide import decide
from tests.support.waiting import eventually


class Version(NamedTuple):
    budget: int
    rate: int
    handler_rate: int
    allowance: int
    cron: str
    queue: str


# Each is the tighter one in something.
OLD = Version(budget=100, rate=5, handler_rate=70, allowance=900, cron="0 0 1 1 *", queue="old")
NEW = Version(budget=10, rate=50, handler_rate=7, allowance=90, cron="* * * * *", queue="new")
TIGHTER = {"budget": 10, "rate": 5, "handler_rate": 7, "allowance": 90}


@pytest.fixture
def version(env):
    def build(declared):
        app = Queuety(
            env.dsn,
            schema=env.schema,
            group_cost_budgets={"tenant:*": declared.budget},
            queue_rate_limits={"mail": Rate(declared.rate, per=60)},
            allowances={"acme": Allowance(declared.allowance, per="month")},
        )

        @app.job(queue=declared.queue, rate_limit=Rate(declared.handler_rate, per=60))
        async def report() -> None: ...

        app.schedule("report", report.bind(), cron=declared.cron)
        return app

    return build


@pytest.fixture
def in_force(app, conn):
    async def read():
        usage = {row["name"]: row for row in await conn.fetch("SELECT * FROM budget_usage")}
        job = await app.jobs.dispatch("report", delay=3600)
        return Version(
            usage["tenant:*"]["budget"],
            usage["mail"]["rate"],
            usage["report"]["rate"],
            (await app.accounts.balance("acme")).limit,
            (await app.schedules.status("report")).cron,
            (await job.status()).queue,
        )

    return read


async def open_once(app):
    async with app:
        pass


async def becomes(in_force, expected):
    async def has_become():
        return await in_force() == expected

    await eventually(has_become)


async def test_a_process_that_merely_opens_undoes_nothing(version, in_force):
    async with version(NEW).worker():
        await open_once(version(OLD))
        assert await in_force() == NEW


async def test_with_no_worker_alive_the_last_app_to_open_decides(version, in_force):
    await version(NEW).worker().flush()
    for declared in (OLD, NEW, OLD):
        await open_once(version(declared))
        assert await in_force() == declared


@pytest.mark.parametrize(("first", "second"), [(OLD, NEW), (NEW, OLD)], ids=["deploy", "rollback"])
async def test_a_change_takes_full_effect_when_the_other_workers_have_gone(version, in_force, first, second):
    async with AsyncExitStack() as leaving:
        await leaving.enter_async_context(version(first).worker())
        async with version(second).worker():
            assert await in_force() == first._replace(**TIGHTER)
            await open_once(version(second))
            assert await in_force() == first._replace(**TIGHTER)
            await leaving.aclose()
            await becomes(in_force, second)


async def test_a_deploy_that_is_given_up_leaves_nothing_behind(version, in_force):
    async with version(OLD).worker():
        await version(NEW).worker().flush()
        await becomes(in_force, OLD)


async def test_a_worker_on_an_app_that_opened_long_ago_puts_its_own_in_force(version, in_force):
    async with version(NEW) as new:
        await open_once(version(OLD))
        async with new.worker():
            assert await in_force() == NEW


async def test_what_only_a_web_process_declares_holds_once_the_old_workers_have_gone(app, version, in_force):
    async with version(OLD).worker():
        await open_once(version(NEW))
        assert await in_force() == OLD
    async with app.worker():
        await becomes(in_force, NEW)


async def test_a_workers_coming_or_going_does_not_bring_back_what_was_removed(version):
    async with version(NEW) as app, app.worker():
        await app.schedules.remove("report")
        await app.worker().flush()
        await app.worker().flush()
        assert await app.schedules.list() == []
        await open_once(version(OLD))
        assert [each.cron for each in await app.schedules.list()] == [NEW.cron]


async def test_a_killed_worker_counts_until_its_lease_ends(env, conn, processes, version, in_force):
    worker = await processes.python(
        "-c",
        "import asyncio, os; from queuety_async import Queuety; "
        "app = Queuety(schema=os.environ['QUEUETY_SCHEMA'], group_cost_budgets={'tenant:*': 1}); "
        "asyncio.run(app.worker().run())",
    )
    await eventually(lambda: conn.fetchval("SELECT memory_bytes FROM worker_status"))
    await worker.kill()
    await open_once(version(NEW))
    assert await in_force() == NEW._replace(budget=1)
    await conn.execute("UPDATE workers SET lease_until = now()")
    await open_once(version(NEW))
    assert await in_force() == NEW


@pytest.fixture
def schema(env):
    return env.schema


async def test_a_worker_whose_lease_had_lapsed_gets_its_values_back(conn, version, in_force):
    async with version(NEW).worker():
        await conn.execute("UPDATE workers SET lease_until = now()")
        await open_once(version(OLD))
        await conn.execute("UPDATE workers SET lease_until = now() + lease")
        await becomes(in_force, NEW)


async def test_rates_with_different_windows_all_hold(env):
    async with AsyncExitStack() as workers:
        for rate in (Rate(2, per=60), Rate(3, per=3600)):
            app = Queuety(env.dsn, schema=env.schema, queue_rate_limits={"default": rate})

            @app.job
            async def nothing() -> None: ...

            await workers.enter_async_context(app.worker())
        jobs = await app.jobs.dispatch_many(nothing.bind() for _ in range(4))
        await jobs[1].result(timeout=20)
        assert (await jobs[2].explain()).reason == "queue_rate"
        await env.advance(61)
        await jobs[2].result(timeout=20)
        await env.advance(61)
        assert (await jobs[3].explain()).reason == "queue_rate"


@given(live=st.lists(st.integers(1, 4)), last_opened=st.integers(1, 4), stored=st.integers(1, 4))
def test_no_live_workers_limit_is_passed_and_a_disputed_option_stays(live, last_opened, stored):
    assert decide(live, last_opened, stored, min) == min(live, default=last_opened)
    option = decide(live, last_opened, stored, None)
    assert option == (stored if len(set(live)) > 1 else live[0] if live else last_opened)
