"""A caller's open transaction has ended a run that another waits for."""

import asyncio

from tests.support.waiting import reaches


async def test_a_child_ended_in_an_open_transaction_stalls_no_worker(app, conn):
    child = app.workflow("child").wait_for_signal("go")
    race = (
        app.workflow("race")
        .start_workflows("items", child, result_key="ids")
        .wait_for_workflows("ids", mode="first_success")
    )
    neighbour = app.job(lambda: "ran", name="neighbour")
    parent = await race.dispatch({"items": [1, 2]})
    held, free = map(app.workflows.get, (await parent.status()).state["ids"])
    async with app.worker():
        await reaches(held, "waiting_for_signal")
        await reaches(free, "waiting_for_signal")
        async with conn.transaction():
            await held.signal("go", connection=conn)
            await free.signal("go")
            for _ in range(5):
                assert await (await neighbour.dispatch()).result(5) == "ran"
        await parent.result(20)


async def test_a_wait_for_a_run_that_an_open_transaction_holds_lets_the_worker_rest(app, conn):
    held = await app.workflow("held").wait_for_signal("go").dispatch({})
    async with conn.transaction():
        await held.signal("go", connection=conn)
        waiter = await app.workflow("waiter").wait_for_workflows("id").dispatch({"id": held.id})
        await asyncio.wait_for(app.worker().flush(), 5)
    await app.worker().flush()
    await waiter.result(0)
