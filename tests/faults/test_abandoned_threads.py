"""A thread goes on when the task that awaits it is cancelled."""

import asyncio
import threading

from queuety_async import current
from tests.support.waiting import eventually, reaches


async def test_a_thread_keeps_its_units_when_a_middleware_stops_waiting_for_it(app):
    events, may_end = [], threading.Event()

    @app.middleware
    async def hurry(context, call_next):
        async with asyncio.timeout(0.05 if context.job_id == first.id else None):
            return await call_next()

    @app.job(concurrency_group="one", concurrency_limit=1, max_attempts=1)
    def work() -> None:
        events.append("start")
        if current().job_id == first.id:
            may_end.wait(20)
        events.append("end")

    first, second = await work.dispatch(), await work.dispatch()
    async with app.worker():
        await eventually(lambda: events)
        asyncio.get_running_loop().call_later(0.5, may_end.set)
        await second.result(20)
        assert "TimeoutError" in (await reaches(first, "buried")).error
        await eventually(lambda: len(events) == 4)
    assert events == ["start", "end", "start", "end"]
