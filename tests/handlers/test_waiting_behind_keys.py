"""A handler that awaits an ordered job, a debounced one or an item never hangs in silence."""

import asyncio

import pytest

from queuety_async import Debounce, JobFailed
from tests.support.waiting import eventually

UNWATCHED = {"system_memory_awareness": False}
TOLD_IN = 5


@pytest.fixture
def ran():
    return []


@pytest.fixture
def child(app, ran):
    @app.job(ordered_by="{key}")
    async def child(key: str, name: str = "child") -> None:
        ran.append(name)

    return child


@pytest.mark.parametrize("way", ["directly", "behind others", "after", "through a function", "debounced"])
@pytest.mark.slow_after_first
async def test_awaiting_a_job_behind_its_own_key_is_told(app, child, way):
    key = {"debounce": Debounce(0.01, key="k")} if way == "debounced" else {"ordered_by": "k"}

    @app.durable
    async def function() -> None:
        await child("k")

    @app.job(max_attempts=1, **key)
    async def parent(is_first: bool) -> None:
        if not is_first:
            return
        if way == "debounced":
            awaited = await parent.dispatch(False)
        elif way == "through a function":
            awaited = await function.dispatch()
        else:
            awaited = await child.dispatch("k")
            if way == "behind others":
                awaited = await child.dispatch("k")
            elif way == "after":
                awaited = await child.options(after=awaited).dispatch("other")
        await awaited.result()

    async with app.worker():
        job = await parent.dispatch(True)
        with pytest.raises(
            JobFailed, match=rf"job {job.id} .* ordered_by or debounce key. Give .* another key"
        ):
            await job.result(TOLD_IN)


async def test_of_two_that_wait_behind_each_others_keys_the_newer_is_told(app, child):
    started = []

    @app.job(ordered_by="{own}", max_attempts=1)
    async def parent(own: str, other: str, pause: float) -> None:
        started.append(own)
        await eventually(lambda: len(started) == 2)
        await asyncio.sleep(pause)
        await (await child.dispatch(other)).result()

    older, newer = await app.jobs.dispatch_many([parent.bind("a", "b", 0), parent.bind("b", "a", 0.1)])
    async with app.worker(concurrency=1, **UNWATCHED), app.worker(concurrency=1, **UNWATCHED):
        with pytest.raises(JobFailed, match="would never end"):
            await newer.result(TOLD_IN)
        await newer.cancel()
        await older.result(20)


async def test_a_job_ahead_that_needs_the_waiters_budget_is_found(app, child):
    await app.groups.set_budget("model", 1)

    @app.job(uses={"model": 1}, max_attempts=1)
    async def parent() -> None:
        await child.options(uses={"model": 1}).dispatch("k")
        await (await child.dispatch("k")).result()

    async with app.worker():
        with pytest.raises(JobFailed, match="child needs 1 of the budget of group model"):
            await (await parent.dispatch()).result(TOLD_IN)


@pytest.mark.parametrize("awaits", ["a job", "a function"])
async def test_the_slot_is_lent_to_the_jobs_ahead_and_to_no_other(app, child, ran, awaits):
    @app.durable
    async def function() -> None:
        await child("k", "awaited")

    @app.job
    async def parent() -> list[str]:
        await app.jobs.dispatch_many(
            [child.bind("other", "other"), child.bind("k", "1"), child.bind("k", "2")]
        )
        await (await (child.dispatch("k", "awaited") if awaits == "a job" else function.dispatch())).result()
        return ran

    async with app.worker(concurrency=1):
        assert await (await parent.dispatch()).result(20) == ["1", "2", "awaited"]


async def test_the_slot_is_lent_to_the_batch_of_an_item(app):
    @app.batch(size=2)
    async def double(numbers: list[int]) -> list[int]:
        return [2 * number for number in numbers]

    @app.job
    async def parent() -> list[int]:
        items = await app.jobs.dispatch_many(map(double.bind, range(9)))
        return await asyncio.gather(*(item.result() for item in items[::4]))

    async with app.worker(concurrency=1):
        assert await (await parent.dispatch()).result(20) == [0, 8, 16]


async def test_a_circle_through_any_item_of_a_waiting_batch_is_found(app, child):
    @app.batch(size=2, wait=60)
    async def relay(keys: list[str]) -> None:
        await (await child.dispatch(keys[0])).result()

    @app.job(ordered_by="k", max_attempts=1)
    async def parent() -> None:
        _, second = await app.jobs.dispatch_many([relay.options(max_attempts=1).bind("k")] * 2)
        await second.result()

    async with app.worker():
        with pytest.raises(JobFailed, match="would never end"):
            await (await parent.dispatch()).result(TOLD_IN)
