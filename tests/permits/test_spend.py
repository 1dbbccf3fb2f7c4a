import asyncio
import json

import anyio
import pytest

from queuety_async import Allowance, BudgetExceeded, Queuety, Rate, WorkflowFailed


async def test_the_spend_is_charged_before_the_block_and_later_calls_see_its_settle(app, conn):
    await app.accounts.set_allowance("acme", Allowance(1000, per="month"))
    with app.acting_for("acme", tags={"request": "7"}):
        async with app.permit(spend=600, labels={"model": "large"}) as permit:
            assert await conn.fetchval("SELECT amount FROM spend_ledger") == 600
            permit.settle(spend=80, labels={"tokens": "9"})
    balance = await app.accounts.balance("acme")
    assert (balance.spent, balance.unsettled) == (80, 0)
    row = await conn.fetchrow("SELECT * FROM spend_ledger")
    assert (row["account"], row["job_id"], json.loads(row["tags"])) == ("acme", None, {"request": "7"})
    assert json.loads(row["labels"]) == {"model": "large", "tokens": "9"}


async def test_without_a_settle_the_whole_spend_stands_unsettled(app, ledger):
    with app.acting_for("acme"):
        async with app.permit(spend=600):
            pass
    assert await ledger() == [(600, False)]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_settle_reaches_the_ledger_although_nothing_was_charged_ahead(app, ledger, is_cancelled):
    with anyio.CancelScope() as scope:
        async with app.permit() as permit:
            permit.settle(spend=12)
            if is_cancelled:
                scope.cancel()
    assert await ledger() == [(12, True)]


@pytest.mark.parametrize("ahead", [None, 5])
async def test_a_cancelled_job_still_pays_what_its_permit_settles(app, ledger, ahead):
    has_entered = asyncio.Event()

    @app.job(account="acme")
    async def call():
        async with app.permit(spend=ahead) as permit:
            try:
                has_entered.set()
                await asyncio.Event().wait()
            finally:
                permit.settle(spend=12)

    job = await call.dispatch()
    async with app.worker():
        await has_entered.wait()
        await job.cancel()
    assert (await ledger(), (await app.accounts.balance("acme")).spent) == ([(12, True)], 12)


async def test_labels_that_are_settled_without_a_spend_reach_the_charge_and_leave_it_unsettled(app, ledger):
    with app.acting_for("acme"):
        async with app.permit(spend=600, labels={"model": "large"}) as permit:
            permit.settle(labels={"request": "7"})
    [(labels,)] = await app.db.fetch("SELECT labels::text FROM queuety.spend_ledger")
    assert (json.loads(labels), await ledger()) == ({"model": "large", "request": "7"}, [(600, False)])
    balance = await app.accounts.balance("acme")
    assert (balance.spent, balance.unsettled) == (600, 600)


@pytest.mark.parametrize("is_paused", [False, True])
async def test_a_spend_past_the_allowance_is_refused_at_once_and_takes_nothing(app, ask, ledger, is_paused):
    await app.accounts.set_allowance("acme", Allowance(100, per=None))
    await app.groups.set_rate("calls", Rate(1, per=3600))
    if is_paused:
        await app.groups.pause("calls")
    with app.acting_for("acme"), pytest.raises(BudgetExceeded) as refusal:
        async with app.permit(uses={"calls": 1}, spend=101, timeout=20):
            pass
    assert (refusal.value.budget, refusal.value.limit, refusal.value.needed) == ("allowance", 100, 101)
    await app.groups.resume("calls")
    await ask(uses={"calls": 1}).has_entered()
    assert await ledger() == []


@pytest.mark.parametrize("place", ["web process", "step"])
async def test_ten_calls_that_reserve_100_and_settle_to_5_fit_under_500(app, ledger, place):
    async def call():
        async with app.permit(uses={"model": 1}, spend=100) as permit:
            await asyncio.sleep(0.01)
            permit.settle(spend=5)

    @app.step(max_attempts=1)
    async def calls(state):
        await asyncio.gather(*(call() for _ in range(10)))

    if place == "step":
        run = await app.workflow("calls").max_spend(500).then(calls).dispatch()
        await app.worker().flush()
        await run.result(0)
        assert (await run.status()).budget.spend == 50
    else:
        await app.accounts.set_allowance("acme", Allowance(500, per="day"))
        with app.acting_for("acme"):
            await calls({})
    assert await ledger() == [(5, True)] * 10


async def test_a_permit_whose_charge_waits_holds_no_units(app, ask):
    await app.accounts.set_allowance("acme", Allowance(100, per=None))
    await app.groups.set_budget("model", 2)
    with app.acting_for("acme"):
        first = await ask(uses={"model": 1}, spend=100).has_entered()
        second = ask(uses={"model": 1}, spend=50)
        with pytest.raises(TimeoutError):
            await ask(uses={"model": 1}, spend=50, timeout=0).task
    await (await ask(uses={"model": 1}).has_entered()).leave()
    await first.leave(spend=50)
    await second.has_entered()


async def test_in_a_handler_the_spend_is_the_jobs_and_is_stored_before_it_completes(app, conn):
    @app.step
    async def think(state):
        async with app.permit(spend=state["worst"]) as permit:
            permit.settle(spend=3)

    flow = app.workflow("think").max_tree_spend(50).account("acme").then(think)
    async with app.worker():
        run = await flow.dispatch({"worst": 50})
        await run.result(20)
        row = await conn.fetchrow("SELECT amount, account, workflow_id, job_id IS NOT NULL FROM spend_ledger")
        assert tuple(row) == (3, "acme", run.id, True)
        with pytest.raises(WorkflowFailed, match="max_tree_spend is 50"):
            await (await flow.dispatch({"worst": 51})).result(20)


async def test_closing_the_app_stores_the_last_settle_and_leaves_no_row(env, conn):
    async with Queuety(env.dsn, schema=env.schema) as other, other.permit(spend=9) as permit:
        permit.settle(spend=2)
    assert await conn.fetchval("SELECT amount FROM spend_ledger") == 2
    assert await conn.fetchval("SELECT (SELECT count(*) FROM jobs) + (SELECT count(*) FROM workers)") == 0
