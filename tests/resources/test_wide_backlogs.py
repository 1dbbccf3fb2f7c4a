"""More lanes than one claim looks at, beside a backlog that fills every claim."""

import asyncio

import pytest

from queuety_async import Rate
from tests.support.waiting import eventually


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    @app.job
    async def note(name: str) -> None:
        ran.append(name)

    return note


@pytest.mark.parametrize("backlog", [{"queue": "bulk"}, {"priority": "low"}], ids=["queue", "priority"])
async def test_a_free_group_behind_many_held_ones_does_not_wait_for_another_backlog(app, note, ran, backlog):
    await app.groups.pause("held:*")
    groups = [*(f"held:{n}" for n in range(200)), "last"]
    await app.jobs.dispatch_many(note.options(concurrency_group=group).bind(group) for group in groups)
    await app.jobs.dispatch_many(note.options(**backlog).bind("backlog") for _ in range(300))
    await app.worker(concurrency=4, system_memory_awareness=False).flush()
    assert ran.index("last") < 50


@pytest.mark.parametrize("option", ["concurrency_group", "queue"])
async def test_lanes_of_a_handler_that_the_worker_lacks_hide_nothing_behind_a_backlog(
    app, open_app, note, ran, option
):
    other = await open_app()
    foreign = other.job(lambda: None, name="foreign")
    await other.jobs.dispatch_many(foreign.options(**{option: f"b{n}"}).bind() for n in range(300))
    await app.jobs.dispatch_many(note.options(**{option: "a"}).bind("backlog") for _ in range(300))
    await note.options(**{option: "c"}).dispatch("last")
    await app.worker(concurrency=4, system_memory_awareness=False).flush()
    assert ran.index("last") < 50


@pytest.mark.slow
@pytest.mark.parametrize("option", ["concurrency_group", "queue"])
async def test_many_scopes_take_turns_at_a_handlers_rate(app, env, conn, ran, no_polls, option):
    async def has_stopped_looking():
        before = await conn.fetchval("SELECT last_value FROM claims")
        await asyncio.sleep(0.3)
        return before == await conn.fetchval("SELECT last_value FROM claims")

    @app.job(rate_limit=Rate(48, per=60))
    async def limited(n: int) -> None:
        ran.append(n)

    calls = [limited.options(**{option: f"t{n}"}).bind(n) for n in range(384)]
    await app.jobs.dispatch_many(calls * 3)
    async with app.worker(system_memory_awareness=False):
        for minute in range(1, 9):
            await eventually(lambda minute=minute: len(ran) >= 48 * minute)
            await eventually(has_stopped_looking)
            await env.advance(61)
    assert len(set(ran)) == 384
