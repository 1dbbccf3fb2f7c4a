"""Workers that could all take the same jobs rest after an empty claim, and lose no hint by it."""

import asyncio

import pytest

from queuety_async.worker.claiming import pacing
from queuety_async.worker.claiming.pacing import Pacing
from tests.support.waiting import eventually


@pytest.fixture
def rests(monkeypatch):
    """The rivals that a worker knew of at each empty claim. Even one rival then makes it rest."""
    rivals, rest = [], Pacing.rest
    monkeypatch.setattr(pacing, "UNPACED", 0)
    monkeypatch.setattr(pacing, "SECONDS_FOR_EACH", 0.05)
    monkeypatch.setattr(Pacing, "rest", lambda self, now: (rivals.append(self.rivals), rest(self, now)))
    return rivals


async def test_only_workers_with_the_same_queues_and_handlers_are_rivals(
    gates, open_app, start_worker, rests
):
    await start_worker(queues=["other"])
    await start_worker(await open_app())
    await start_worker()
    await gates.start("first")
    await start_worker()
    await eventually(lambda: any(rests))
    assert max(rests) == 1


async def test_workers_that_rest_still_act_on_every_hint(app, gates, start_worker, no_polls, rests):
    await app.groups.set_budget("model", 1)
    await start_worker(concurrency=1)
    await gates.start("fills the worker that knows of no rival")
    await start_worker()
    await eventually(lambda: any(rests))
    for number in range(5):
        async with app.permit(uses={"model": 1}):
            job = await gates.dispatch(str(number), uses={"model": 1})
            await asyncio.sleep(0.01 * number)
        gates.open(str(number))
        await job.result(10)


@pytest.mark.parametrize(("rivals", "longest"), [(0, 0), (2, 0), (3, 0.02), (10_000, 0.5)])
def test_a_few_workers_never_rest_and_none_rests_as_long_as_a_poll(rivals, longest):
    paced = Pacing()
    paced.rivals = rivals
    for _ in range(100):
        paced.learn([], took_jobs=False, now=0)
        assert paced.rest_left(0) <= longest
    paced.learn([], took_jobs=True, now=0)
    assert paced.rest_left(0) == 0
