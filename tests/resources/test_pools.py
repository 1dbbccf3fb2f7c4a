"""Pools of real processes."""

import asyncio
import os
import signal
from itertools import pairwise

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from queuety_async.pool.sizing import PoolSettings, Sizing, restart_delay
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

SOURCE = """
from contextlib import asynccontextmanager
from pathlib import Path

@asynccontextmanager
async def resources():
    note("opened")
    if "CANNOT_OPEN" in os.environ:
        os._exit(3)
    yield

app = Queuety(schema=os.environ["QUEUETY_SCHEMA"], resources=resources)
leaked = []

@app.job
async def work(until=None, leak=0):
    note("began", until=until)
    leaked.append(b"x" * (leak << 20))
    while until and not Path(until).exists():
        await asyncio.sleep(0.02)
"""
ADAPTIVE = ("--min-workers", 1, "--max-workers", 2, "--concurrency", 2)
slow = pytest.mark.slow


@pytest.fixture
async def workers(env):
    async with worker_processes(env.dsn, env.schema, source=SOURCE) as workers:
        yield workers


@pytest.fixture
def work(app):
    return app.job(lambda until=None, leak=0: None, name="work")


@pytest.fixture
def pool_of(conn):
    """Waits until this many workers are at work, and gives their pids."""

    async def wait(count):
        async def pids():
            rows = await conn.fetch("SELECT pid FROM worker_status WHERE status = 'working'")
            return {pid for (pid,) in rows} if len(rows) == count else None

        return await eventually(pids)

    return wait


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
async def test_a_killed_child_is_replaced_and_its_job_comes_back_at_once(workers, work, pool_of):
    parent = await workers.start("--workers", 2, "--lease", 600)
    children = await pool_of(2)
    assert children == {child.pid for child in psutil.Process(parent.pid).children()}
    assert children == {entry.pid for entry in workers.ledger.entries("opened")}
    await work.dispatch("never")
    [first] = await workers.ledger.wait_for("began")
    os.kill(first.pid, signal.SIGKILL)
    await workers.ledger.wait_for("began", 2)
    assert len(await pool_of(2) - children) == 1


async def test_no_child_outlives_a_killed_parent(workers, work):
    job = await work.dispatch("never")
    parent = await workers.start("--workers", 1, "--drain-timeout", 600)
    [child] = await workers.ledger.wait_for("began")
    await parent.kill()
    await eventually(lambda: is_gone(child.pid))
    status = await job.status()
    assert (status.status, status.attempts) == ("pending", 0)


async def test_a_signal_to_the_whole_process_group_counts_once_and_drains(workers, work, conn):
    job = await work.dispatch("go")
    parent = await workers.start("--workers", 1)
    await workers.ledger.wait_for("began")
    os.killpg(parent.pid, signal.SIGINT)
    await eventually(lambda: conn.fetchval("SELECT status = 'draining' FROM worker_status"))
    await asyncio.sleep(0.2)
    (workers.directory / "go").touch()
    assert await parent.wait() == 0
    assert (await job.status()).status == "completed"
    assert not await conn.fetch("SELECT * FROM worker_status")


@slow
async def test_a_second_signal_to_the_parent_skips_the_drain(workers, work, conn):
    job = await work.dispatch("never")
    parent = await workers.start("--workers", 1, "--drain-timeout", 600)
    await workers.ledger.wait_for("began")
    parent.send(signal.SIGTERM)
    await eventually(lambda: conn.fetchval("SELECT status = 'draining' FROM worker_status"))
    assert await parent.terminate() == 0
    assert (await job.status()).status == "pending"


@slow
async def test_children_that_keep_crashing_are_replaced_ever_more_slowly(workers):
    parent = await workers.start("--workers", 1, CANNOT_OPEN="1")
    starts = await workers.ledger.wait_for("opened", 5, timeout=25)
    for crashes, (earlier, later) in enumerate(pairwise(starts), start=1):
        assert later.at - earlier.at > restart_delay(crashes)
    assert "exited with status 3. The next one starts in 1 seconds" in parent.output
    assert await parent.terminate() == 0


@pytest.mark.parametrize(
    ("flags", "leak"), [(("--max-jobs", 2), 0), pytest.param(("--max-memory-mb", 220), 100, marks=slow)]
)
async def test_a_child_that_reaches_its_limit_is_replaced(app, workers, work, flags, leak):
    jobs = await app.jobs.dispatch_many(work.bind(leak=leak) for _ in range(4))
    await workers.start("--workers", 1, *flags)
    for job in jobs:
        await job.result(20)
    first, second, third, fourth = (entry.pid for entry in workers.ledger.entries("began"))
    assert first == second != third == fourth


@pytest.mark.slow
async def test_a_pool_grows_only_for_work_that_it_could_start_and_shrinks_after(app, workers, work, pool_of):
    await app.queues.set_budget("default", 2)
    await app.jobs.dispatch_many(work.bind("go") for _ in range(20))
    parent = await workers.start(*ADAPTIVE, "--idle-grace", 0.3)
    await workers.ledger.wait_for("began", 2)
    await asyncio.sleep(1)
    assert len(psutil.Process(parent.pid).children()) == 1
    await app.queues.set_budget("default", 100)
    await workers.ledger.wait_for("began", 4)
    assert len(await pool_of(2)) == len(psutil.Process(parent.pid).children())
    (workers.directory / "go").touch()
    await eventually(lambda: len(psutil.Process(parent.pid).children()) == 1)
    assert len(workers.ledger.entries("began")) == 20


@slow
async def test_a_pool_finds_the_one_runnable_group_among_hundreds_of_paused_ones(app, workers, work):
    await app.groups.pause("held:*")
    await app.jobs.dispatch_many(work.options(concurrency_group=f"held:{n}").bind() for n in range(500))
    await app.jobs.dispatch_many(work.bind("never") for _ in range(2))
    parent = await workers.start(*ADAPTIVE)
    await workers.ledger.wait_for("began", 2)
    await asyncio.sleep(1.5)
    assert len(psutil.Process(parent.pid).children()) == 1
    await work.options(concurrency_group="last").dispatch()
    await workers.ledger.wait_for("began", 3)


@slow
async def test_a_pool_grows_only_if_a_whole_further_worker_fits(app, workers, work):
    await app.jobs.dispatch_many(work.bind("never") for _ in range(4))
    too_much = ("--max-memory-mb", "10TB", "--drain-timeout", 0)
    parent = await workers.start(*ADAPTIVE, *too_much)
    await workers.ledger.wait_for("began", 2)
    await asyncio.sleep(1.5)
    assert len(psutil.Process(parent.pid).children()) == 1
    await parent.terminate()
    await workers.start(*ADAPTIVE, *too_much, "--no-system-memory-awareness")
    await workers.ledger.wait_for("began", 6)


@slow
async def test_shrinking_interrupts_no_job(app, workers, work, pool_of):
    jobs = await app.jobs.dispatch_many(work.bind(until) for until in ("early", "late", "late"))
    await workers.start(*ADAPTIVE, "--idle-grace", 0.3, "--drain-timeout", 0)
    await workers.ledger.wait_for("began", 3)
    (workers.directory / "early").touch()
    await pool_of(1)
    await asyncio.sleep(0.5)
    (workers.directory / "late").touch()
    for job in jobs:
        await job.result(20)
    assert len(workers.ledger.entries("began")) == 3


@given(st.lists(st.tuples(st.integers(0, 60), st.booleans(), st.booleans()), max_size=60))
def test_the_size_stays_in_bounds_and_shrinks_only_after_a_whole_grace_of_spare_capacity(looks):
    sizing = Sizing(PoolSettings(min_workers=2, max_workers=5, idle_grace=3), concurrency=10)
    for now, (running, is_waiting, can_grow) in enumerate(looks):
        before = sizing.size
        sizing.update(now, running, is_waiting, can_grow)
        assert 2 <= sizing.size <= min(5, before + (is_waiting and can_grow))
        if sizing.size < before:
            recent = looks[max(0, now - 3) : now + 1]
            assert all(running <= sizing.size * 10 for running, _, _ in recent)
            assert not is_waiting
