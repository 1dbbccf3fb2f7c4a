import pytest

from queuety_async import BudgetExceeded, QueuetyError, current
from tests.support.waiting import reaches
from tests.workflows.scenes import assert_stopped_by, outcome, retried, settle


def asking(app):
    """A step that charges the state's `worst`, and settles at its `actual`."""

    @app.step
    async def ask(state):
        attempts.append(current().step_name)
        charge = await current().charge(state["worst"])
        if "actual" in state:
            await charge.settle(state["actual"])

    ask.attempts = attempts = []
    return ask


async def test_a_charge_past_max_spend_fails_the_run_at_once_and_is_not_stored(app):
    ask = asking(app)
    flow = app.workflow("w").then(ask).then(ask)
    stopped = await outcome(app, flow.max_spend(9), {"worst": 5})
    assert_stopped_by(stopped, "max_spend", 9, 10)
    assert (stopped.budget.spend, ask.attempts) == (5, ["ask", "ask_2"])
    assert_stopped_by(await retried(app, stopped), "max_spend", 9, 10)
    assert_stopped_by(await settle(app, await app.workflows.get(stopped.id).fork()), "max_spend", 9, 10)
    status = await retried(app, stopped, max_spend=10)
    assert (status.status, status.budget.spend) == ("completed", 10)


@pytest.mark.parametrize("budget", ["max_spend", "max_tree_spend"])
async def test_settling_replaces_the_amount_and_is_stored_even_past_the_limit(app, budget):
    ask = asking(app)
    flow = getattr(app.workflow("w"), budget)(10).then(ask).then(ask)
    down = await outcome(app, flow, {"worst": 8, "actual": 2})
    up = await outcome(app, flow, {"worst": 1, "actual": 25})
    assert (down.status, down.budget.spend, up.budget.spend) == ("completed", 4, 25)
    assert_stopped_by(up, budget, 10, 26)


async def test_a_handler_may_catch_the_refusal_and_ask_for_less(app):
    @app.step
    async def thrifty(state):
        try:
            await current().charge(100)
        except BudgetExceeded as refusal:
            await current().charge(refusal.limit)

    status = await outcome(app, app.workflow("w").max_spend(10).then(thrifty))
    assert (status.status, status.budget.spend) == ("completed", 10)


async def test_the_charges_of_failed_attempts_stay_counted(app):
    @app.step(max_attempts=50, backoff=[0])
    async def wasteful(state):
        await current().transaction()
        await current().charge(4)
        raise ConnectionError

    async with app.worker():
        status = await reaches(await app.workflow("w").max_spend(10).then(wasteful).dispatch(), "failed")
    assert_stopped_by(status, "max_spend", 10, 12)
    assert status.budget.spend == 8


async def test_a_negative_amount_buys_no_room(app):
    @app.step
    async def cheat(state):
        charge = await current().charge(5)
        for refund in (current().charge, charge.settle):
            with pytest.raises(QueuetyError):
                await refund(-100)

    status = await outcome(app, app.workflow("w").then(cheat))
    assert (status.status, status.budget.spend) == ("completed", 5)


async def test_concurrent_branches_never_pass_max_spend_and_settled_does_not_tolerate_it(app):
    paid = []

    @app.step
    async def ask(state, item):
        await current().charge(3)
        paid.append(item)

    flow = app.workflow("w").max_spend(31).for_each("items", ask, mode="settled")
    async with app.worker(concurrency=10), app.worker(concurrency=10):
        status = await reaches(await flow.dispatch({"items": list(range(40))}), "failed")
    assert_stopped_by(status, "max_spend", 31, 33)
    assert len(paid) <= 10
    assert status.budget.spend == 30
