"""What may happen between a step's end and the commit of its result. No next step may start before that."""

import asyncio
import gc

import pytest

from queuety_async import WorkflowFailed, current
from tests.support.waiting import eventually


@pytest.fixture
def two_steps(app, made):
    def declare(first, **options):
        @app.durable(**options)
        async def two_steps() -> None:
            await current().step("first", first)
            await current().step("second", lambda: made.append("second"))

        return two_steps

    return declare


async def test_a_result_waits_for_a_transaction_that_holds_its_run(app, conn, made, two_steps):
    async def lock_own_run():
        await conn.execute("BEGIN")
        await conn.execute("SELECT FROM runs WHERE id = $1 FOR UPDATE", current().workflow_id)
        made.append("first")

    async with app.worker():
        run = await two_steps(lock_own_run).dispatch()
        await eventually(lambda: made)
        await asyncio.sleep(0.1)
        assert made == ["first"]
        await conn.execute("COMMIT")
        await run.result(timeout=20)
    assert made == ["first", "second"]


async def test_the_result_of_a_job_that_was_taken_back_is_not_recorded(app, conn, flush, made, two_steps):
    async def lose_the_claim_once():
        made.append("first")
        if len(made) == 1:
            await conn.execute("UPDATE jobs SET status = 'pending', worker_id = NULL, claim = NULL")

    run = await two_steps(lose_the_claim_once).dispatch()
    await flush(concurrency=1)
    await run.result(timeout=0)
    assert made == ["first", "first", "second"]


async def test_no_step_starts_after_the_deadline(app, conn, flush, made, two_steps):
    async def pass_the_deadline():
        await conn.execute("UPDATE runs SET deadline_at = deadline_at - interval '2 hours'")

    run = await two_steps(pass_the_deadline, must_complete_within=3600).dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match="must_complete_within"):
        await run.result(timeout=0)
    assert made == []


@pytest.mark.parametrize("own_threshold", [700, 0])
async def test_many_bodies_raise_the_collectors_threshold_only_while_they_run(app, flush, own_threshold):
    together, seen, before = asyncio.Barrier(100), set(), gc.get_threshold()

    async def look():
        await together.wait()
        seen.add(gc.get_threshold()[0])

    @app.durable
    async def looks() -> None:
        await current().step("look", look)

    await app.workflows.dispatch_many([looks.bind()] * 100)
    gc.set_threshold(own_threshold)
    try:
        await flush(concurrency=100)
        assert (seen, gc.get_threshold()[0]) == ({own_threshold and 10_700}, own_threshold)
    finally:
        gc.set_threshold(*before)


async def test_a_steps_transaction_is_recorded_after_what_the_body_has_seen_already(app, flush, made):
    """The body hears of "quick", and its report waits for "slow" to stop. "writes" commits meanwhile."""
    has_begun, is_stopping, has_written = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def slow():
        try:
            has_begun.set()
            await asyncio.Event().wait()
        finally:
            is_stopping.set()
            await has_written.wait()

    async def writes():
        await is_stopping.wait()
        await current().transaction()
        asyncio.current_task().add_done_callback(lambda _: has_written.set())

    @app.durable
    async def races() -> list[str]:
        order, loser = [], asyncio.create_task(current().step("slow", slow))

        async def run(name, make):
            await current().step(name, make)
            order.append(name)
            loser.cancel()

        await asyncio.gather(run("quick", has_begun.wait), run("writes", writes))
        made.append(order)
        await current().wait_for_signal("go on")
        return order

    run = await races.dispatch()
    await flush()
    assert made[0] == ["quick", "writes"]
    await run.signal("go on")
    await flush()
    assert await run.result(timeout=0) == ["quick", "writes"]


async def test_a_lost_claim_starts_nothing_when_its_result_is_sent_with_its_heirs(app, conn, made, two_steps):
    may_end = asyncio.Event()

    async def first():
        made.append("first")
        await may_end.wait()

    async with app.worker():
        run = await two_steps(first).dispatch()
        await eventually(lambda: made)
        await conn.execute("UPDATE jobs SET status = 'pending', worker_id = NULL, claim = NULL, attempts = 0")
        await eventually(lambda: len(made) == 2)
        may_end.set()
        await run.result(timeout=20)
    assert made == ["first", "first", "second"]


async def test_a_timer_that_is_recorded_with_a_result_stops_the_next_step(app, made):
    @app.durable
    async def gives_up() -> str:
        async with asyncio.timeout(3600):
            await current().step("first", lambda: made.append("first"))
        try:
            async with asyncio.timeout(0.05):
                await current().step("endless", asyncio.Event().wait)
        except TimeoutError:
            await current().step("second", lambda: made.append("second"))
        return "gave up"

    async with app.worker():
        assert await (await gives_up.dispatch()).result(timeout=20) == "gave up"
    assert made == ["first", "second"]
