import asyncio
import re

import pytest

from queuety_async import current
from queuety_async.monitoring import Monitor
from tests.dashboard.reading import words
from tests.support.waiting import eventually


@pytest.fixture
async def run(app, env):
    """A function that has made a call of each kind, and now waits for a signal."""

    @app.job(backoff=[60])
    async def fetch(url: str) -> str:
        await current().charge(7)
        if current().attempt == 1:
            raise OSError("busy")
        return "page"

    @app.durable
    async def read(text: str) -> int:
        return len(await fetch(text))

    @app.durable
    async def research(topic: str) -> str:
        await read(await fetch(topic))
        await current().step("stamp", lambda: "noon")
        await asyncio.sleep(3600)
        await current().emit("Waiting for a review")
        async with asyncio.timeout(86_400):
            return (await current().wait_for_signal("review"))["by"]

    run = await research.dispatch("tides")
    for seconds in (100, 100, 3600, 0.1):
        await app.worker().flush()
        await env.advance(seconds)
    return run


async def test_a_function_shows_its_calls_and_what_it_waits_for(app, mount, run):
    calls = (await Monitor(app).calls(run.id)).calls
    assert [
        (call.kind, call.status, call.attempts, call.result) for call in calls if call.name != "emit"
    ] == [
        ("job", "completed", 2, '"page"'),
        ("child", "completed", None, "4"),
        ("step", "completed", 1, '"noon"'),
        ("timer", "completed", None, "null"),
        ("timer", "waiting", None, None),
        ("signal", "waiting", None, None),
    ]
    page = await (await mount(actions=True)).get(f"runs/{run.id}")
    for part in (
        r"It waits for a timer of 1d, due in [\w.]+; the signal review\.",
        r'fetch job → "page" .* completed [^#]* 1\.7m \d+ms 2 14 read child → 4 .* 14 stamp',
        "Stream Waiting for a review",
    ):
        assert re.search(part, words(page)), part
    assert 'value="review"' in page.text


async def test_a_signal_to_a_function_says_whether_it_was_awaited(app, mount, post, run):
    path = f"workflows/{run.id}/signal"
    assert "it waits for 'review'" in await post(path, 202, name="reveiw")
    await post(path, name="review", payload='{"by": "ana"}')
    await app.worker().flush()
    page = words(await (await mount()).get(f"runs/{run.id}"))
    assert re.search(r'timer of 1d not needed .* Result "ana"', page)
    assert "It waits" not in page


async def test_a_replay_that_differs_shows_the_two_calls(open_app, mount):
    async def deploy(amount):
        app = await open_app()

        @app.job
        async def pay(amount: int): ...

        @app.durable
        async def order() -> None:
            await pay(amount)
            await current().wait_for_signal("ship")

        return app, order

    old, order = await deploy(10)
    run = await order.dispatch()
    await old.worker().flush()
    new, _ = await deploy(11)
    await run.signal("ship")
    client = await mount()

    async def held_page():
        return page if "Held until" in (page := words(await client.get(f"runs/{run.id}"))) else None

    async with new.worker():
        page = await eventually(held_page)
    assert re.search(r'They are now {"amount":11}\. .* In its record: pay {"amount":10}', page)
