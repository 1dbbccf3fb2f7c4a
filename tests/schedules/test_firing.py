import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from queuety_async import NotFound, Queuety
from tests.support.waiting import eventually

HOUR = timedelta(hours=1)
WARSAW = ZoneInfo("Europe/Warsaw")


async def tick(): ...


async def declare(app, options=None, **timing):
    app.schedule("tick", app.job(tick, **options or {}).bind(), **timing)
    assert await app.worker().flush() == 0


async def ran_after(env, duration):
    await env.advance(duration)
    return await env.app.worker().flush()


async def test_every_fires_once_an_interval_and_missed_ticks_collapse(app, env):
    await declare(app, every=HOUR)
    waits = [0.9, 0.1, 0.5, 10, 0, 0.5]
    assert [await ran_after(env, HOUR * wait) for wait in waits] == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(("month", "fired_at"), [(3, ["02:30", "03:00", "02:30"]), (10, ["02:30"] * 3)])
async def test_a_nightly_cron_fires_once_a_night_across_a_change_of_clocks(app, env, month, fired_at):
    last_day = datetime((await env.now()).year + 1, month, 31, 1, tzinfo=UTC)
    change = last_day - timedelta(days=last_day.isoweekday() % 7)
    await env.advance(change - 36 * HOUR - await env.now())
    await declare(app, cron="30 2 * * *", timezone="Europe/Warsaw")
    for _ in range(3):
        [schedule] = await app.schedules.list()
        assert await ran_after(env, schedule.next_at - await env.now()) == 1
        assert await ran_after(env, HOUR) == 0
    times = [job.created_at.astimezone(WARSAW) for job in reversed(await app.jobs.list())]
    assert [f"{time:%H:%M}" for time in times] == fired_at
    assert [(time.date() - change.date()).days for time in times] == [-1, 0, 1]


async def test_each_tick_fires_once_across_several_workers(app, env, open_app):
    async with AsyncExitStack() as workers:
        for _ in range(4):
            other = await open_app()
            await declare(other, every=HOUR)
            await workers.enter_async_context(other.worker())
        for count in range(1, 9):

            async def has_run(count=count):
                return len(await app.jobs.list(status="completed")) >= count

            await env.advance(HOUR)
            await eventually(has_run)
    assert len(await app.jobs.list()) == 8


@pytest.mark.parametrize(("overlap", "waiting", "then"), [("allow", 3, 3), ("skip", 1, 1), ("buffer", 1, 2)])
@pytest.mark.slow_after_first
async def test_overlap_decides_what_a_tick_does_while_the_last_is_unfinished(
    app, env, overlap, waiting, then
):
    await declare(app, every=HOUR, overlap=overlap)
    await app.queues.pause("default")
    for _ in range(3):
        await ran_after(env, HOUR)
    assert len(await app.jobs.list()) == waiting
    await app.queues.resume("default")
    assert await app.worker().flush() == then
    assert await ran_after(env, HOUR) == 1


async def test_a_schedule_starts_runs_and_skips_while_one_is_unfinished(app, env):
    flow = app.workflow("review").wait_for_signal("go")
    app.schedule("review", flow.bind({"n": 1}), every=HOUR, overlap="skip")
    for wait in (0, HOUR, HOUR):
        await ran_after(env, wait)
    [run] = await app.workflows.list()
    await app.signal(run.id, "go")
    assert await app.workflows.get(run.id).result(0) == {"n": 1}
    await ran_after(env, HOUR)
    assert len(await app.workflows.list()) == 2


async def test_a_running_worker_fires_on_the_real_clock(app):
    fired = asyncio.Semaphore(0)

    @app.job
    async def beat():
        fired.release()

    app.schedule("beat", beat.bind(), every=0.05)
    async with app.worker(), asyncio.timeout(20):
        for _ in range(3):
            await fired.acquire()
    assert len(await app.jobs.list()) >= 3


async def test_a_restart_keeps_the_next_tick_and_a_new_timing_starts_afresh(app, env):
    async def restart(every):
        other = Queuety(env.dsn, schema=env.schema)
        other.schedule("tick", other.job(tick).bind(), every=every)
        return await other.worker().flush()

    await restart(HOUR)
    await env.advance(HOUR)
    assert await restart(HOUR) == 1
    await env.advance(HOUR)
    assert await restart(5 * HOUR) == 0
    await env.advance(5 * HOUR)
    assert await restart(5 * HOUR) == 1


async def test_a_schedule_that_no_worker_declares_stays_but_does_not_fire(app, env, open_app):
    await declare(await open_app(), every=HOUR)
    app.job(tick)
    assert await ran_after(env, HOUR) == 0
    assert [(each.name, each.target, each.every) for each in await app.schedules.list()] == [
        ("tick", "tick", 3600)
    ]
    await app.schedules.remove("tick")
    with pytest.raises(NotFound, match="tick"):
        await app.schedules.remove("tick")


async def test_a_tick_that_no_budget_could_fit_is_logged_and_the_next_fires(app, env, caplog):
    await app.queues.set_budget("default", 1)
    await declare(app, {"cost_units": 2}, every=HOUR)
    assert await ran_after(env, HOUR) == 0
    assert "'tick' missed a tick" in caplog.text
    await app.queues.set_budget("default", 2)
    assert await ran_after(env, HOUR) == 1


@pytest.mark.slow
async def test_a_flush_runs_what_it_fired_though_no_hint_arrives(app, env, conn, monkeypatch):
    monkeypatch.setattr("queuety_async.store.listener.Listener._tell", lambda *_: None)
    await declare(app, every=HOUR)
    await env.advance(HOUR)
    async with conn.transaction():
        # The firing can't finish, so the worker looks again meanwhile, and finds nothing.
        await conn.execute("LOCK schedules IN SHARE MODE")
        flush = asyncio.ensure_future(app.worker().flush())
        await asyncio.sleep(1.3)
    assert await flush == 1
