"""Many processes that wait for one group."""

import pytest

from tests.support.waiting import eventually

PROCESSES = 7


@pytest.fixture
async def line_up(open_app, ask, conn):
    """Has each of several processes wait for one unit, one after the other."""
    apps = [await open_app() for _ in range(PROCESSES)]
    for each in apps:
        await (await ask(each, uses={"model": 1}).has_entered()).leave()

    async def line_up():
        callers = []
        for each in apps:
            callers.append(ask(each, uses={"model": 1}))
            await eventually(lambda: conn.fetchval("SELECT count(*) = $1 FROM reservations", len(callers)))
        return callers

    return line_up


async def test_a_long_line_is_served_in_order_and_needs_no_poll(app, ask, no_polls, line_up):
    await app.groups.set_budget("model", 1)
    inside = await ask(uses={"model": 1}).has_entered()
    line = await line_up()
    while line:
        assert not any(caller.entered.is_set() for caller in line)
        await inside.leave()
        inside = await line.pop(0).has_entered()


async def test_far_back_in_line_units_are_held_only_from_lower_priorities_or_after_a_long_wait(
    app, ask, conn, waiting, line_up
):
    await app.groups.set_budget("model", 1)
    await ask(uses={"model": 1}).has_entered()
    await line_up()
    ask(uses={"model": 1}, priority="low")
    await waiting(PROCESSES + 1)

    async def reserved_ahead_after(seconds):
        async with conn.transaction():
            await conn.execute(
                "UPDATE reservations SET made_at = now() - $1 * interval '1 s' + job_id * interval '1 us'",
                seconds,
            )
            return [row["reserved"] for row in await waiting(PROCESSES + 1)]

    assert await reserved_ahead_after(-60) == [0, 1, 2, 3, 4, 4, 4, 7]
    assert await reserved_ahead_after(2.5) == [0, 1, 2, 3, 4, 5, 6, 7]


async def test_a_worker_does_not_queue_for_the_lock_of_a_group_that_only_permits_wait_for(app, ask, waiting):
    await app.groups.set_budget("model", 1)
    await ask(uses={"model": 1}).has_entered()
    ask(uses={"model": 1})
    await waiting()

    @app.job
    async def unrelated() -> None: ...

    async with app.worker():
        await (await unrelated.dispatch()).result(20)
        async with app.db.session.borrow() as connection, connection.transaction():
            await connection.fetch("SELECT queuety.lock_scopes('{group:model}', true)")
            await (await unrelated.dispatch()).result(5)
