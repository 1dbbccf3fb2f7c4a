"""`current().transaction()`: a handler's writes commit with its completion, exactly once."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest

from queuety_async import Abort, JobFailed, RetryLater, current
from tests.support.waiting import reaches
from tests.support.workers import worker_processes

KINDS = ["job", "step", "branch", "action"]


class Payments:
    """A table of the user's own."""

    def __init__(self, conn, schema):
        self._conn = conn
        self.insert = f"INSERT INTO {schema}.payments VALUES ($1)"

    async def add(self, number):
        await (await current().transaction()).execute(self.insert, number)

    async def all(self):
        return [number for (number,) in await self._conn.fetch("SELECT number FROM payments ORDER BY 1")]


@pytest.fixture
async def payments(conn, env):
    await conn.execute("CREATE TABLE payments (number integer)")
    return Payments(conn, env.schema)


async def dispatch_as(app, kind, body, **options):
    async def work(state=None, second=None):
        await body()

    if kind == "job":
        return await app.job(work, **options).dispatch()
    step = app.step(work, **options)
    if kind == "action":
        machine = app.machine("pay").state("paying").action(step).on("paid", "done")
        handle = await machine.state("done", terminal="completed").dispatch()
        await handle.send("paid")
        return handle
    flow = app.workflow("pay")
    return await (flow.then(step) if kind == "step" else flow.for_each("items", step)).dispatch(
        {"items": [1]}
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_only_the_attempt_that_completes_leaves_its_writes(app, payments, kind):
    seen = []

    async def pay():
        await payments.add(current().attempt)
        seen.append(await payments.all())
        if len(seen) == 1:
            raise RetryLater(0)
        if current().attempt == 1:
            raise ConnectionError

    handle = await dispatch_as(app, kind, pay, backoff=[0])
    async with app.worker():
        await handle.result(timeout=20)

    assert seen == [[], [], []]
    assert await payments.all() == [2]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_commit_that_the_database_refuses_completes_nothing(app, conn, payments, kind):
    await conn.execute("ALTER TABLE payments ADD UNIQUE (number) DEFERRABLE INITIALLY DEFERRED")

    async def pay():
        await payments.add(1)
        await payments.add(current().attempt)

    handle = await dispatch_as(app, kind, pay, backoff=[0])
    async with app.worker():
        await handle.result(timeout=20)

    assert await payments.all() == [1, 2]
    assert [(job.status, job.attempts) for job in await app.jobs.list()] == [("completed", 2)]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_handler_that_outlives_its_cancel_commits_nothing(app, payments, kind):
    async def pay():
        await payments.add(1)
        with suppress(asyncio.CancelledError):
            await handle.cancel()

    handle = await dispatch_as(app, kind, pay)
    await app.worker().flush()

    assert await payments.all() == []
    assert [job.status for job in await app.jobs.list()] == ["cancelled"]


async def test_a_handler_that_times_out_commits_nothing(app, payments):
    async def pay():
        await payments.add(1)
        await (await current().transaction()).execute("SELECT pg_sleep(20)")

    job = await dispatch_as(app, "job", pay, timeout=0.2, max_attempts=1)
    await app.worker().flush()

    assert "timeout" in (await job.status()).error
    assert await payments.all() == []


async def test_only_the_winner_of_a_race_commits(app, payments):
    everyone = asyncio.Barrier(5)

    @app.step
    async def bid(state, item):
        await payments.add(item)
        await everyone.wait()

    flow = app.workflow("auction").for_each("bids", bid, "out", mode="first_success")
    run = await flow.dispatch({"bids": list(range(5))})
    await app.worker().flush()

    assert await payments.all() == [(await run.result(timeout=0))["out"]["winner"]["item"]]


async def test_a_handler_can_nest_a_transaction_in_its_own(app, payments):
    async def pay():
        await payments.add(1)
        conn = await current().transaction()
        with suppress(asyncpg.DivisionByZeroError):
            async with conn.transaction():
                await payments.add(2)
                await conn.execute("SELECT 1 / 0")
        await payments.add(3)

    await dispatch_as(app, "job", pay)
    await app.worker().flush()

    assert await payments.all() == [1, 3]


@pytest.mark.parametrize(("sql", "error"), [("ROLLBACK", "Leave it open"), ("SELECT 1 / 0", "aborted")])
async def test_a_job_whose_writes_were_lost_does_not_complete(app, payments, sql, error):
    async def pay():
        await payments.add(1)
        with suppress(asyncpg.DivisionByZeroError):
            await (await current().transaction()).execute(sql)

    job = await dispatch_as(app, "job", pay, max_attempts=1)
    await app.worker().flush()

    with pytest.raises(JobFailed, match=error):
        await job.result(timeout=0)
    assert await payments.all() == []


async def test_a_transaction_that_loses_its_connection_is_retried(app, conn, payments):
    async def pay():
        await payments.add(current().attempt)
        if current().attempt == 1:
            pid = (await current().transaction()).get_server_pid()
            await conn.execute("SELECT pg_terminate_backend($1, 5000)", pid)

    job = await dispatch_as(app, "job", pay, backoff=[0])
    async with app.worker():
        await job.result(timeout=20)

    assert await payments.all() == [2]


async def test_transaction_refuses_what_it_cannot_join(app, conn):
    job = await dispatch_as(app, "job", lambda: current().transaction(conn), max_attempts=1)
    await app.worker().flush()

    assert "SQLAlchemy AsyncSession" in (await job.status()).error


async def test_what_is_dispatched_on_the_transaction_shares_its_fate(app):
    @app.job
    async def receipt(attempt: int): ...

    async def pay():
        await receipt.options(connection=await current().transaction()).dispatch(current().attempt)
        if current().attempt == 1:
            raise ConnectionError

    run = await dispatch_as(app, "step", pay, backoff=[0])
    async with app.worker():
        await run.result(timeout=20)

    [sent] = await app.jobs.list(name="receipt")
    assert (await app.jobs.get(sent.id).status()).payload == {"attempt": 2}


async def test_a_charge_stays_counted_when_the_transaction_rolls_back(app, payments):
    async def pay():
        await payments.add(1)
        await current().charge(7)
        raise Abort("no")

    run = await dispatch_as(app, "step", pay)
    await app.worker().flush()

    assert (await run.status()).budget.spend == 7
    assert await payments.all() == []


@pytest.mark.parametrize("pool_size", [1, 3])
@pytest.mark.slow_after_first
async def test_more_handlers_than_connections_all_commit_while_they_charge(open_app, payments, pool_size):
    app = await open_app(pool_size=pool_size)

    @app.step(max_attempts=1)
    async def pay(state, item):
        context = current()
        await payments.add(item)
        await (await context.charge(5)).settle(2)
        await context.emit(item)
        await context.checkpoint("paid", lambda: True)

    flow = app.workflow("payroll").max_tree_spend(1000).max_tree_cost_units(40).for_each("items", pay)
    run = await flow.dispatch({"items": list(range(40))})
    async with app.worker(), app.worker():
        await run.result(timeout=25)

    budget = (await run.status()).budget
    assert await payments.all() == list(range(40))
    assert (budget.spend, budget.tree_spend, budget.cost_units) == (80, 80, 40)


@pytest.mark.parametrize("pool_size", [1, 2])
async def test_handlers_that_hold_transactions_can_still_call_the_app(open_app, pool_size):
    app = await open_app(pool_size=pool_size)

    @app.job(max_attempts=1, timeout=5)
    async def pay():
        await current().transaction()
        return (await app.jobs.get(current().job_id).status()).status

    jobs = await app.jobs.dispatch_many(pay.bind() for _ in range(3))
    await app.worker().flush()

    assert [await job.result(timeout=0) for job in jobs] == ["processing"] * 3


async def test_a_handler_can_charge_after_it_signals_its_run_on_the_transaction(app):
    async def pay():
        context = current()
        await app.signal(context.workflow_id, "paid", connection=await context.transaction())
        await context.charge(1)

    run = await dispatch_as(app, "step", pay, timeout=5, max_attempts=1)
    await app.worker().flush()

    assert (await run.status()).error is None


DIES_INSIDE = """
@app.step
async def pay(state, item=None):
    conn = await current().transaction()
    await conn.execute(state["insert"], current().attempt)
    note("wrote")
    await asyncio.Event().wait()
"""


@pytest.mark.parametrize("kind", ["step", pytest.param("branch", marks=pytest.mark.slow)])
async def test_a_worker_killed_inside_the_transaction_leaves_one_write(app, env, payments, kind):
    @app.step
    async def pay(state, item=None):
        await payments.add(current().attempt)

    flow = app.workflow("pay")
    flow = flow.then(pay) if kind == "step" else flow.for_each("items", pay)
    run = await flow.dispatch({"insert": payments.insert, "items": [1]})
    async with worker_processes(env.dsn, env.schema, source=DIES_INSIDE) as workers:
        worker = await workers.start("--lease", 1)
        await workers.ledger.wait_for("wrote")
        await worker.kill()
    async with app.worker():
        status = await reaches(run, "completed")

    assert await payments.all() == [2]
    assert status.budget.transitions == 1
