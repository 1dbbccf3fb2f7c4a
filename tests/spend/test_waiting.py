"""A charge that would fit but for open ones waits for them."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from queuety_async import Allowance, BudgetExceeded, current
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_processes


@pytest.fixture(autouse=True)
async def allowance(app):
    await app.accounts.set_allowance("acme", Allowance(500))


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr("queuety_async.spend.waiting.POLL", 3600)


@pytest.fixture
def someone_waits(conn):
    return lambda: eventually(lambda: conn.fetchval("SELECT bool_or(has_waiters) FROM meters"))


async def call(worst=100, actual=5):
    charge = await current().charge(worst)
    await asyncio.sleep(0.01)
    await charge.settle(actual)


async def run_one(app, handler, **options):
    job = await app.job(account="acme", **options)(handler).dispatch()
    async with app.worker():
        return await job.result(timeout=20)


@pytest.mark.parametrize("budget", ["max_spend", "max_tree_spend"])
async def test_ten_branches_that_reserve_100_and_settle_to_5_all_fit_under_500(app, no_polling, budget):
    @app.step
    async def ask(state, item):
        await call()

    flow = getattr(app.workflow("flow"), budget)(500).for_each("items", ask)
    async with app.worker(concurrency=10):
        status = await reaches(await flow.dispatch({"items": list(range(10))}), "completed")
    assert status.budget.spend == 50


async def test_tasks_of_one_attempt_wait_for_each_other(app, no_polling):
    async def many():
        await asyncio.gather(*(call(100, 1) for _ in range(100)))

    await run_one(app, many)
    assert (await app.accounts.balance("acme")).spent == 100


async def test_a_subtask_waits_for_the_task_that_started_it(app, someone_waits):
    async def parent():
        charge = await current().charge(500)
        subtask = asyncio.create_task(call())
        await someone_waits()
        await charge.settle(1)
        await subtask

    await run_one(app, parent)
    assert (await app.accounts.balance("acme")).spent == 6


async def in_gather():
    await asyncio.gather(call(), call())


async def in_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(call())


async def in_anyio():
    async with anyio.create_task_group() as group:
        group.start_soon(call)


async def in_wait():
    [done], _ = await asyncio.wait([asyncio.create_task(call())])
    done.result()


@pytest.mark.parametrize(
    "further", [call, in_gather, in_task_group, in_anyio, in_wait, lambda: asyncio.wait_for(call(), 60)]
)
async def test_a_charge_is_refused_if_only_the_task_that_awaits_it_could_make_room(app, further):
    async def greedy() -> str:
        await current().charge(450)
        try:
            await further()
        except* BudgetExceeded:
            outcome = "refused"
        return outcome

    assert await run_one(app, greedy) == "refused"


async def test_the_charge_of_a_task_that_has_ended_is_not_waited_for(app):
    async def never_settles() -> int:
        results = await asyncio.gather(*(current().charge(100) for _ in range(8)), return_exceptions=True)
        return sum(isinstance(each, BudgetExceeded) for each in results)

    assert await run_one(app, never_settles) == 3


async def test_a_wait_that_cannot_be_seen_through_ends_after_the_handlers_timeout(app):
    async def tangled() -> str:
        await current().charge(450)
        ended = asyncio.Event()
        subtask = asyncio.create_task(call())
        subtask.add_done_callback(lambda _: ended.set())
        await ended.wait()
        return type(subtask.exception()).__name__

    assert await run_one(app, tangled, timeout=0.9) == "BudgetExceeded"


async def test_of_two_that_wait_for_each_other_one_is_refused(app, open_app):
    both_hold, other = asyncio.Barrier(2), await open_app()

    async def twice() -> bool:
        first = await current().charge(200)
        await both_hold.wait()
        try:
            await call(200)
        except BudgetExceeded:
            return False
        finally:
            await first.settle(1)
        return True

    job, _ = (each.job(account="acme")(twice) for each in (app, other))
    jobs = [await job.dispatch(), await job.dispatch()]
    async with app.worker(concurrency=1), other.worker(concurrency=1):
        assert sorted([await each.result(timeout=20) for each in jobs]) == [False, True]


@pytest.mark.parametrize(("ending", "fits"), [("settle", True), ("return", False), ("credit", True)])
@pytest.mark.slow_after_first
async def test_a_waiter_in_another_process_is_told_and_its_timeout_stands_still(
    app, open_app, no_polling, someone_waits, ending, fits
):
    holds, other = asyncio.Event(), await open_app()

    @app.job(account="acme")
    async def holder():
        charge = await current().charge(500)
        holds.set()
        await someone_waits()
        await asyncio.sleep(0.7)
        if ending == "settle":
            await charge.settle(5)
        elif ending == "credit":
            await app.accounts.credit("acme", 100)

    @other.job(account="acme", timeout=0.5, max_attempts=1)
    async def waiter() -> bool:
        with suppress(BudgetExceeded):
            await current().charge(100)
            return True
        return False

    async with app.worker(), other.worker():
        await holder.dispatch()
        await holds.wait()
        assert await (await waiter.dispatch()).result(timeout=20) is fits


@pytest.mark.parametrize("kind", ["job", "run"])
async def test_work_is_refused_if_only_the_handler_that_awaits_it_could_make_room(app, kind):
    @app.step
    async def step(state):
        await call()

    job = app.job(call)
    flow = app.workflow("parent").run_workflow(app.workflow("child").then(step))

    async def awaits() -> str:
        await current().charge(450)
        handle = await (job if kind == "job" else flow).dispatch()
        [failure] = await asyncio.gather(handle.result(), return_exceptions=True)
        return str(failure)

    assert "allowance is 500" in await run_one(app, awaits)


async def test_a_handler_that_awaits_work_which_can_go_on_is_waited_for(app):
    @app.job
    async def model():
        await asyncio.sleep(0.05)

    @app.job(account="acme")
    async def ask():
        charge = await current().charge(100)
        await (await model.dispatch()).result()
        await charge.settle(5)

    jobs = await app.jobs.dispatch_many(ask.bind() for _ in range(10))
    async with app.worker(concurrency=20):
        await asyncio.gather(*(job.result(timeout=20) for job in jobs))
    assert (await app.accounts.balance("acme")).spent == 50


async def test_a_charge_that_cannot_fit_beside_the_closed_ones_does_not_wait(app, pay):
    await pay("acme", 450)

    async def hopeless() -> int:
        async def ask():
            with pytest.raises(BudgetExceeded) as refusal:
                await current().charge(51)
            return refusal.value.needed

        await current().charge(10)
        subtask = asyncio.create_task(ask())
        await eventually(subtask.done)
        return subtask.result()

    assert await run_one(app, hopeless) == 511


async def test_a_charge_that_is_cancelled_takes_nothing(app, ledger, someone_waits):
    async def impatient():
        charge = await current().charge(450)
        waiting = asyncio.create_task(current().charge(100))
        await someone_waits()
        for turns in range(6):
            in_flight = asyncio.create_task(current().charge(1))
            for _ in range(turns):
                await asyncio.sleep(0)
            if not in_flight.cancel():
                await in_flight.result().settle(0)
            await current().progress(turns)
        waiting.cancel()
        await charge.settle(5)

    await run_one(app, impatient)
    assert await ledger("amount") == [(5,)] + [(0,)] * (len(await ledger("id")) - 1)
    assert (await app.accounts.balance("acme")).spent == 5


HOLDS = """
@app.job(account="acme", max_attempts=1)
async def holder():
    await current().charge(500)
    note("holds")
    await asyncio.Event().wait()
"""


@pytest.mark.slow
async def test_the_charge_of_a_killed_worker_closes_with_its_lease(app, env, conn, ledger, someone_waits):
    @app.job(account="acme")
    async def waiter():
        await current().charge(100)

    async with worker_processes(env.dsn, env.schema, source=HOLDS) as workers:
        worker = await workers.start("--lease", 2)
        await eventually(lambda: conn.fetch("SELECT FROM worker_status"))
        await app.jobs.dispatch("holder")
        await workers.ledger.wait_for("holds")
        async with app.worker():
            job = await waiter.dispatch()
            await someone_waits()
            await worker.kill()
            assert "allowance is 500" in (await reaches(job, "buried")).error
    assert await ledger("amount, is_settled") == [(500, False)]
