"""A session's long-lived tasks are supervised."""

import asyncio

import pytest

from queuety_async import DatabaseUnavailable, Queuety
from queuety_async.store.batcher import Batcher
from tests.support.waiting import eventually


async def crash():
    raise LookupError("a bug")


async def await_a_cancelled_future():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


@pytest.mark.parametrize("fault", [crash, await_a_cancelled_future])
async def test_a_task_that_crashes_is_logged_and_started_again_and_the_others_go_on(app, caplog, fault):
    @app.job
    async def double(n: int) -> int:
        return n * 2

    starts = []

    async def flaky():
        starts.append(None)
        if len(starts) < 3:
            await fault()

    waiting = asyncio.ensure_future((await double.dispatch(21)).result(20))
    app.db.session.spawn(flaky)
    await eventually(lambda: len(starts) == 3)
    assert ["flaky" in record.message for record in caplog.records if record.exc_info] == [True, True]
    async with app.worker():
        assert await waiting == 42


async def test_a_batcher_that_crashes_fails_that_batch_and_serves_the_next(app, caplog):
    async def send(items):
        return [item for item in items if item != "lost"]

    batcher = Batcher(app.db.session, send)
    with pytest.raises(RuntimeError, match="shared statement failed"):
        await asyncio.wait_for(batcher.submit("lost"), 10)
    assert await asyncio.wait_for(batcher.submit("kept"), 10) == "kept"
    assert "crashed" in caplog.text


async def test_an_app_opened_in_one_task_and_closed_in_another_fails_all_who_wait(env):
    app = Queuety(env.dsn, schema=env.schema)
    tasks = asyncio.all_tasks()
    await asyncio.create_task(app.__aenter__())
    run = await app.workflow("wait").wait_for_signal("go").dispatch()
    batcher = Batcher(app.db.session, lambda _: asyncio.Event().wait())
    waiting = [asyncio.ensure_future(each) for each in (run.result(), anext(run.stream()), batcher.submit(1))]
    await asyncio.sleep(0.05)

    await asyncio.create_task(app.__aexit__())

    for each in (*waiting, batcher.submit(2)):
        with pytest.raises(DatabaseUnavailable):
            await asyncio.wait_for(each, 10)
    assert asyncio.all_tasks() == tasks
