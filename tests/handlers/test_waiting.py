"""A handler that awaits other work never hangs in silence."""

import asyncio

import anyio
import pytest

from queuety_async import SELF, InvalidTransition, JobFailed, current
from tests.support.waiting import eventually, reaches

UNWATCHED = {"system_memory_awareness": False}


@pytest.fixture
def double(app):
    @app.job
    async def double(number: int) -> int:
        return 2 * number

    return double


async def test_parents_that_fill_the_worker_lend_their_slots_at_any_depth(app):
    @app.job(max_attempts=1)
    async def count_leaves(depth: int) -> int:
        children = [await count_leaves.dispatch(depth - 1) for _ in range(2 if depth else 0)]
        return sum(await asyncio.gather(*(child.result() for child in children))) or 1

    roots = await app.jobs.dispatch_many(count_leaves.bind(3) for _ in range(4))
    async with app.worker(concurrency=2):
        assert [await root.result(30) for root in roots] == [8] * 4


async def test_a_slot_is_lent_to_a_run_and_its_descendants(app):
    @app.step
    async def split(state):
        return {"parts": [state["item"] - 1] * 2 if state["item"] else []}

    tree = (
        app.workflow("tree")
        .then(split)
        .start_workflows("parts", SELF)
        .wait_for_workflows("started_workflow_ids")
    )

    @app.job
    async def parent() -> None:
        await (await tree.dispatch({"item": 2})).result()

    async with app.worker(concurrency=1):
        await (await parent.dispatch()).result(30)
    assert len(await app.workflows.list(status="completed")) == 7


async def test_a_slot_is_lent_to_nothing_else(app):
    order, may_end = [], asyncio.Event()

    @app.job
    async def note(name: str) -> None:
        order.append(name)
        await may_end.wait()

    @app.job
    async def parent() -> None:
        await app.jobs.dispatch_many(note.bind("stranger") for _ in range(3))
        first, second = await note.dispatch("awaited"), await note.dispatch("awaited")
        await asyncio.gather(first.result(), second.result())
        order.append("parent")

    job = await parent.dispatch()
    async with app.worker(concurrency=1, **UNWATCHED):
        await eventually(lambda: order)
        await asyncio.sleep(0.1)
        assert order == ["awaited"], "one handler has one slot to lend"
        may_end.set()
        await job.result(20)
    assert order[:3] == ["awaited", "awaited", "parent"]


async def test_a_plain_def_lends_its_thread_too(app):
    @app.job
    def child() -> str:
        return "done"

    @app.job
    def parent() -> str:
        return anyio.from_thread.run(anyio.from_thread.run(child.dispatch).result)

    async with app.worker(concurrency=1):
        assert await (await parent.dispatch()).result(20) == "done"


async def test_a_worker_that_drains_still_runs_what_its_handlers_await(app, double):
    @app.job
    async def parent() -> int:
        return await (await double.dispatch(4)).result()

    job = await parent.dispatch()
    await app.worker(max_jobs=1).run()
    assert await job.result(0) == 8


@pytest.mark.parametrize("limit", ["group", "queue", "uses", "concurrency_limit"])
@pytest.mark.slow_after_first
async def test_the_newest_waiter_is_told_when_waiters_hold_all_that_their_work_needs(app, limit):
    options = {
        "group": {"concurrency_group": "model"},
        "queue": {"queue": "model"},
        "uses": {"uses": {"model": 1}},
        "concurrency_limit": {"concurrency_group": "serial", "concurrency_limit": 2},
    }[limit]
    await app.groups.set_budget("model", 2)
    await app.queues.set_budget("model", 2)
    started = []

    @app.job(**options)
    async def child() -> None: ...

    @app.job(max_attempts=1, **options)
    async def parent(number: int) -> None:
        started.append(number)
        await eventually(lambda: len(started) == 2)
        await asyncio.sleep(0.1 * number)
        await (await child.dispatch()).result()

    older, newer = await app.jobs.dispatch_many(map(parent.bind, range(2)))
    async with app.worker(concurrency=1, **UNWATCHED), app.worker(concurrency=1, **UNWATCHED):
        with pytest.raises(JobFailed, match=r"would never end: child needs 1 of .* hold 2 of its 2\. Give"):
            await newer.result(20)
        await older.result(20)


@pytest.mark.slow
@pytest.mark.parametrize("surveyor", ["goes on", "stalls"])
async def test_a_waiter_is_told_although_another_worker_makes_the_surveys(app, conn, surveyor):
    await app.groups.pause("paused")

    @app.job(queue="first")
    async def patient() -> None:
        async with app.permit(uses={"paused": 1}):
            pass

    @app.job(queue="second", max_attempts=1)
    async def vain() -> None:
        await app.jobs.get(current().job_id).result()

    async with app.worker(queues=["first"], drain_timeout=0), conn.transaction():
        await patient.dispatch()
        await eventually(lambda: conn.fetch("SELECT FROM handler_waits"))
        if surveyor == "stalls":
            await conn.execute("SELECT FROM handler_waits FOR UPDATE")
        async with app.worker(queues=["second"]):
            with pytest.raises(JobFailed, match="would never end"):
                await (await vain.dispatch()).result(10)


async def test_a_circle_through_a_run_and_a_held_permit_is_found(app):
    await app.groups.set_budget("model", 1)

    @app.step(uses={"model": 1})
    async def think(state): ...

    @app.job(max_attempts=1)
    async def parent() -> None:
        async with app.permit(uses={"model": 1}):
            await (await app.workflow("thinking").then(think).dispatch()).result()

    async with app.worker():
        assert "the budget of group model" in (await reaches(await parent.dispatch(), "buried")).error


async def test_a_permit_that_its_own_job_keeps_out_is_refused(app):
    await app.groups.set_budget("model", 1)

    @app.job(uses={"model": 1})
    async def both() -> str:
        with pytest.raises(InvalidTransition, match="The wait for permit"):
            async with app.permit(uses={"model": 1}):
                pass
        return "told"

    async with app.worker():
        assert await (await both.dispatch()).result(20) == "told"


async def test_a_handler_that_awaits_itself_is_told(app):
    @app.job(max_attempts=1)
    async def vain() -> None:
        await app.jobs.get(current().job_id).result()

    async with app.worker():
        assert "must end first" in (await reaches(await vain.dispatch(), "buried")).error


@pytest.mark.slow
async def test_a_wait_that_only_takes_long_is_left_alone(app):
    await app.groups.set_budget("model", 2)

    @app.job(uses={"model": 1})
    async def slow(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @app.job(uses={"model": 1}, max_attempts=1)
    async def parent() -> None:
        await (await slow.dispatch(1.5)).result()

    async with app.worker(**UNWATCHED):
        await reaches(await slow.dispatch(2), "processing")
        await (await parent.dispatch()).result(20)


async def test_a_reservation_does_not_block_work_that_a_holder_awaits(app):
    await app.groups.set_budget("model", 4)
    ended = []

    @app.job(concurrency_group="model", cost_units="{units}", max_attempts=1)
    async def work(units: int) -> None:
        if units == 2:
            heavy = await work.dispatch(4)
            await eventually(
                lambda: app.db.fetch("SELECT FROM queuety.reservations WHERE job_id = $1", heavy.id)
            )
            await (await work.dispatch(1)).result()
        ended.append(units)

    async with app.worker(**UNWATCHED):
        await work.dispatch(2)
        await eventually(lambda: len(ended) == 3)
    assert ended == [1, 2, 4]
