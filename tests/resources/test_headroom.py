"""The ramp, the container's memory, the time budget and `max_jobs`."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing
from datetime import timedelta

import pytest

from queuety_async import Rate
from queuety_async.memory.gauge import MB, SAMPLE_EVERY
from queuety_async.memory.headroom import Headroom
from queuety_async.memory.neighbors import Neighbors
from queuety_async.memory.profile import Profile
from queuety_async.memory.readings import SystemMemory, process_memory
from tests.resources.gates import waits_for
from tests.support.waiting import eventually


@pytest.fixture
def host_has(tmp_path, monkeypatch):
    """Sets the megabytes that the host's /proc says are available."""
    (tmp_path / "proc").mkdir()
    monkeypatch.setattr("queuety_async.memory.container.SystemMemory", lambda: SystemMemory(tmp_path))
    return lambda megabytes: (tmp_path / "proc/meminfo").write_text(f"MemAvailable:  {megabytes * 1024} kB\n")


@pytest.mark.parametrize("concurrency", [2, 100, 5000])
def test_the_ramp_of_a_light_handler_reaches_full_concurrency_within_a_second(concurrency):
    headroom = Headroom(concurrency, process_memory() + 900 * MB, 0, None)
    profile = headroom.profiles["light"] = Profile("light", None)
    counts = []
    for tick in range(int(0.9 / SAMPLE_EVERY)):
        if headroom.sample(tick * SAMPLE_EVERY) or not tick:
            offer = headroom.offer(concurrency - profile.running, not tick, None, tick * SAMPLE_EVERY)
            profile.running += min(offer.room, offer.caps["light"])
            counts.append(profile.running)
    assert counts[:2] == [1, 2]
    assert profile.running == concurrency


def test_with_ample_memory_a_new_handler_gets_every_slot_after_one_look_at_its_first_job():
    headroom = Headroom(100, process_memory() + 12_000 * MB, 0, None)
    profile = headroom.profiles["light"] = Profile("light", None)
    assert headroom.offer(100, True, None, 0).caps == {"light": 1}
    profile.running = 1
    headroom.glance(0.002)
    assert headroom.sample(SAMPLE_EVERY)
    assert headroom.offer(99, False, None, SAMPLE_EVERY).caps == {"light": 99}


@pytest.mark.slow
async def test_workers_in_one_container_share_its_free_memory(app, start_worker, host_has):
    started, may_end = [], asyncio.Event()

    @app.job(memory_mb=300)
    async def heavy():
        started.append(None)
        await may_end.wait()

    host_has(1064)  # No job allocates, so this never falls.
    for _ in range(3):
        await start_worker(system_memory_awareness=True)
    jobs = await app.jobs.dispatch_many(heavy.bind() for _ in range(10))
    await eventually(lambda: len(started) >= 3)
    await waits_for(jobs[-1], "system_memory")
    assert len(started) == 3
    may_end.set()
    for job in jobs:
        await job.result(20)


def test_the_memory_that_a_killed_worker_expected_is_free_again():
    identity = f"test{os.getpid()}"
    program = (
        "from queuety_async.memory.neighbors import *; import os, sys, time\n"
        f"neighbors = Neighbors({identity!r}); neighbors.publish(Demand(5, 7))\n"
        "if os.fork() == 0: print(flush=True)\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        closing(Neighbors(identity)) as neighbors,
        subprocess.Popen([sys.executable, "-c", program], **pipes) as worker,
    ):
        worker.stdout.readline()
        assert neighbors.demands() == [(5, 7)]
        worker.kill()
        worker.wait()
        assert neighbors.demands() == [], "though a process that it forked lives on"


async def test_a_peak_of_memory_is_remembered_however_long_ago_its_job_ran(env, app, host_has):
    @app.job
    async def monthly():
        memory = b"x" * (100 * MB)
        await asyncio.sleep(0.05)
        return len(memory)

    host_has(1000)
    await monthly.dispatch()
    await app.worker().flush()
    await env.advance(timedelta(days=31))
    await app.worker().flush()
    host_has(100)
    await monthly.dispatch()
    assert await app.worker().flush() == 0


def test_a_learned_peak_that_never_fits_is_put_to_the_test_after_an_hour(host_has):
    host_has(400)
    with closing(Headroom(10, None, 0, 0)) as headroom:
        headroom.profiles = {
            name: Profile(name, size) for name, size in (("learned", None), ("declared", 500 * MB))
        }
        headroom.profiles["learned"].adopt(None, 500 * MB)
        assert [headroom.offer(10, True, None, now).caps for now in (0, 3500, 3600)] == [
            {"learned": 0, "declared": 0},
            {"learned": 0, "declared": 0},
            {"learned": 1, "declared": 0},
        ]


async def test_light_jobs_fill_a_cold_worker_without_a_poll_or_a_completion(gates, start_worker, no_polls):
    await gates.dispatch_many("light", 100)
    await start_worker(system_memory_awareness=True)
    await gates.running("light", 100)


async def test_a_handler_whose_jobs_only_fail_is_ramped_up_too(app, conn):
    @app.job(max_attempts=1)
    async def failing():
        raise RuntimeError

    await app.jobs.dispatch_many(failing.bind() for _ in range(200))
    assert await app.worker().flush() == 200
    assert await conn.fetchval("SELECT count(DISTINCT started_at) FROM job_status") < 50


@pytest.mark.slow
async def test_a_job_waits_for_system_memory_even_on_an_idle_worker(app, gates, start_worker, host_has):
    @app.job(memory_mb=500)
    async def heavy(): ...

    host_has(400)
    job = await heavy.dispatch()
    await start_worker(system_memory_awareness=True)
    await gates.start("light", priority="low")
    gates.open_all()
    assert "this job needs about 500 MB" in str(await waits_for(job, "system_memory"))
    host_has(2000)
    await job.result(20)
    assert (await job.status()).attempts == 1


async def test_another_worker_takes_a_job_that_one_has_no_memory_for(app, start_worker, host_has, no_polls):
    @app.job(memory_mb=500)
    async def heavy(): ...

    host_has(400)
    job = await heavy.dispatch()
    assert await app.worker().flush() == 0
    await start_worker(system_memory_awareness=False)
    await job.result(20)


async def test_with_no_reading_of_system_memory_jobs_start(app, host_has):
    @app.job(memory_mb=1_000_000)
    async def heavy(): ...

    await heavy.dispatch()
    assert await app.worker().flush() == 1


async def test_what_a_first_job_loaded_for_good_doesnt_park_the_rest(app, host_has):
    model = []

    @app.job
    async def predict():
        if not model:
            model.append(b"x" * (100 * MB))
            host_has(100)
            await asyncio.sleep(0.25)

    host_has(200)
    await predict.dispatch()
    async with app.worker():
        await (await predict.dispatch()).result(20)
        await (await predict.dispatch()).result(20)
    assert len(model) == 1


@pytest.mark.parametrize("held_by", ["memory", "budget", "rate", "pause", "many pauses"])
@pytest.mark.slow_after_first
async def test_nothing_spins_while_work_is_deferred(app, gates, conn, start_worker, host_has, held_by):
    host_has(10 if held_by == "memory" else 10_000)
    if held_by == "budget":
        await app.groups.set_budget("g*", 1)
    elif held_by == "rate":
        await app.groups.set_rate("g*", Rate(1, per=3600))
    elif held_by != "memory":
        await app.groups.pause("g*")
    groups = 300 if held_by == "many pauses" else 1
    await app.jobs.dispatch_many(
        gates.job.options(concurrency_group=f"g{n % groups}").bind("job") for n in range(300)
    )
    for _ in range(2):
        await start_worker(system_memory_awareness=True)
    await asyncio.sleep(0.2)
    claims = "SELECT last_value FROM claims"
    before, began = await conn.fetchval(claims), time.monotonic()
    await asyncio.sleep(0.4)
    assert await conn.fetchval(claims) - before <= 30 * (1 + time.monotonic() - began)


async def test_max_jobs_is_exact(app, gates):
    gates.open_all()
    await gates.dispatch_many("job", 100)
    assert await app.worker(max_jobs=37).run() == 37
    assert len(gates.started) == 37
    assert len(await app.jobs.list(status="pending")) == 63


@pytest.mark.slow
async def test_once_starts_only_what_ends_in_time_by_any_workers_profile(env, app, gates):
    @app.job
    async def slow():
        await asyncio.sleep(0.5)

    gates.open_all()
    await slow.dispatch()
    await app.worker().flush()
    job = await slow.dispatch()
    await gates.dispatch("quick")
    assert await app.worker(time_headroom=59.6).once(time_budget=60) <= 1
    status = await job.status()
    assert (status.status, status.attempts, status.started_at) == ("pending", 0, None)
    await app.worker(time_headroom=50).once(time_budget=60)
    assert (await job.status()).status == "completed"
    assert gates.started == ["quick"]


async def test_a_duration_is_forgotten_after_an_hour(env, app, conn):
    @app.job
    async def work(): ...

    await work.dispatch()
    await app.worker().flush()
    await conn.execute("UPDATE handler_minutes SET longest_seconds = 600")
    await work.dispatch()
    assert await app.worker().once(time_budget=60) == 0
    await env.advance(3700)
    assert await app.worker().once(time_budget=60) == 1


@pytest.mark.slow
async def test_once_releases_a_job_that_outlasts_the_budget_and_doesnt_try_it_again(app, gates):
    job = await gates.dispatch("endless")
    assert await app.worker().once(time_budget=1.5) == 1
    status = await job.status()
    assert (status.status, status.attempts) == ("pending", 0)
    assert await app.worker().once(time_budget=0.5) == 0


async def test_a_job_waits_for_max_memory_while_another_runs(app, gates, start_worker):
    @app.job(memory_mb=600)
    async def heavy(): ...

    await start_worker(max_memory_mb=process_memory() // MB + 400)
    await gates.start("light")
    job = await heavy.dispatch()
    assert "under max_memory_mb; this job needs about 600 MB" in str(await waits_for(job, "memory"))
    gates.open_all()
    await job.result(20)


def test_what_a_thread_takes_is_not_forgotten_when_samples_see_it_freed_before_its_job_ends(monkeypatch):
    rss = 50 * MB
    monkeypatch.setattr("queuety_async.memory.gauge.process_memory", lambda: rss)
    monkeypatch.setattr("queuety_async.memory.gauge.highest_process_memory", lambda: 0)
    headroom = Headroom(16, 350 * MB, 32 * MB, None)
    profile = headroom.profiles["plain"] = Profile("plain", None)
    profile.running = 5  # they allocate late, so only one of them holds its memory at a time
    for second in range(8):
        rss += 50 * MB
        headroom.sample(second + 0.1)
        rss -= 50 * MB
        if second:
            headroom.sample(second + 0.2)
        headroom.ended(profile, second, True, True, second + 0.3)
        offer = headroom.offer(11, False, None, second + 0.3)
        assert offer.caps == {profile.name: 0}, "a sixth job doesn't fit"


def test_light_jobs_end_with_no_reading_but_slow_growth_among_them_is_measured(monkeypatch):
    rss, readings = 50 * MB, []
    monkeypatch.setattr("queuety_async.memory.gauge.process_memory", lambda: readings.append(rss) or rss)
    monkeypatch.setattr("queuety_async.memory.gauge.highest_process_memory", lambda: 0)
    headroom = Headroom(400, 1000 * MB, 32 * MB, None)
    profile = headroom.profiles["light"] = Profile("light", None)
    profile.running, profile.is_known = 400, True
    rss += 20 * MB
    headroom.sample(1)
    readings.clear()
    for _ in range(100):
        headroom.ended(profile, 1.001, True, False, 1.01)
    assert readings == []

    for tenth in range(60):  # Two jobs take 30 MB each, and no one sample sees more than noise.
        rss += MB
        headroom.sample(2 + tenth / 10)
    for _ in range(2):
        rss -= 30 * MB
        headroom.ended(profile, 1.5, True, False, 7.901)
    assert profile.sure_bytes == 30 * MB
