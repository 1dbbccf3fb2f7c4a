"""A worker's own memory, with real allocations in real processes."""

import pytest

from tests.resources.overlap import peak
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

SOURCE = """
import resource, sys
from pathlib import Path

def highest():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10

async def hold(megabytes, before, seconds):
    began = time.monotonic()
    if before:
        await asyncio.sleep(before)
    memory = b"x" * (megabytes << 20)
    await asyncio.sleep(seconds)
    note("ran", megabytes=megabytes, began=began, ended=time.monotonic(), highest=highest())

def hold_plainly(megabytes, before, seconds):
    began = time.monotonic()
    time.sleep(before)
    memory = b"x" * (megabytes << 20)
    time.sleep(seconds)
    note("ran", megabytes=megabytes, began=began, ended=time.monotonic(), highest=highest())

@app.job
async def read(text: str):
    await asyncio.sleep(0.2)
    note("ran", highest=highest())

for name, function in (("async", hold), ("light", hold), ("plain", hold_plainly)):
    app.job(function, name=name)
    app.job(function, name=f"declared {name}", memory_mb=130)
"""
MOST_HELD_AT_ONCE = """
SELECT max((
    SELECT count(*) FROM job_status WHERE started_at <= job.started_at AND finished_at > job.started_at))
FROM job_status AS job
"""
slow = pytest.mark.slow


@pytest.fixture
async def workers(env):
    async with worker_processes(env.dsn, env.schema, source=SOURCE) as workers:
        yield workers


@pytest.fixture
def backlog(app):
    async def dispatch(handler, count, megabytes=130, before=0, seconds=0.4):
        if handler not in app.registry.handlers:
            app.job(lambda megabytes, before, seconds: None, name=handler)
        job = app.registry.handlers[handler]
        return await app.jobs.dispatch_many(job.bind(megabytes, before, seconds) for _ in range(count))

    return dispatch


def highest(ran):
    return max(each.highest for each in ran)


@pytest.mark.parametrize(
    ("handler", "before", "seconds"),
    [
        ("async", 0, 0.4),
        ("plain", 0, 0.4),
        ("declared async", 0.3, 0.2),
        pytest.param("declared plain", 0.3, 0.2, marks=slow),
        pytest.param("async", 0, 1.5, marks=slow),
        pytest.param("plain", 0, 1.5, marks=slow),
        pytest.param("async", 0, 0.001, marks=slow),
        pytest.param("plain", 0, 0.001, marks=slow),
    ],
)
@pytest.mark.slow_after_first
async def test_a_cold_worker_runs_several_heavy_jobs_and_stays_under_its_memory(
    workers, backlog, conn, handler, before, seconds
):
    await backlog(handler, 16, before=before, seconds=seconds)
    await workers.start("--max-memory-mb", 900)
    ran = await workers.ledger.wait_for("ran", 16)
    assert highest(ran) <= 900
    await eventually(lambda: conn.fetchval("SELECT count(finished_at) = 16 FROM job_status"))
    assert await conn.fetchval(MOST_HELD_AT_ONCE) >= 4
    if seconds > 0.1:  # whether briefer ones overlap by their own clocks is up to the GIL
        assert peak(ran) >= 4
    assert await conn.fetchval("SELECT max(attempts) FROM job_status") == 1


@slow
@pytest.mark.parametrize("handler", ["async", "plain"])
async def test_a_heavy_handler_is_told_from_a_light_one_that_runs_beside_it(workers, backlog, handler):
    await backlog(handler, 20, seconds=1)
    await backlog("light", 300, megabytes=0, seconds=0.7)
    await workers.start("--max-memory-mb", 900)
    ran = await workers.ledger.wait_for("ran", 320, timeout=25)
    assert highest(ran) <= 900
    assert peak([each for each in ran if each.megabytes]) >= 4
    assert peak(ran) >= 50


@pytest.mark.parametrize("handler", ["async", pytest.param("plain", marks=slow)])
@pytest.mark.slow
async def test_an_undeclared_late_allocation_is_learned_from_one_run(workers, backlog, handler):
    await workers.start("--max-memory-mb", 500)
    for count, total in ((1, 1), (7, 8)):
        await backlog(handler, count, before=0.25, seconds=0.05)
        ran = await workers.ledger.wait_for("ran", total)
    assert highest(ran) <= 500
    assert peak(ran) >= 2


@slow
@pytest.mark.parametrize("handler", ["async", "plain"])
async def test_an_undeclared_late_allocation_is_learned_from_the_first_wave_of_a_backlog(
    workers, backlog, handler
):
    await backlog(handler, 40, megabytes=50, before=0.5, seconds=0.2)
    await workers.start("--max-memory-mb", 350, "--concurrency", 16)
    ran = await workers.ledger.wait_for("ran", 40, timeout=25)
    wave_ended = ran[15].ended
    assert 2 <= peak([each for each in ran if each.began > wave_ended]) <= 5


@slow
async def test_a_new_worker_goes_by_the_profile_that_another_has_learned(workers, backlog):
    await backlog("async", 1, before=0.8, seconds=0.05)
    assert await (await workers.start("--max-jobs", 1)).wait() == 0
    await backlog("async", 6, before=0.8, seconds=0.05)
    await workers.start("--max-memory-mb", 560)
    ran = await workers.ledger.wait_for("ran", 7)
    assert highest(ran) <= 560
    assert peak(ran) == 3


async def test_a_job_bigger_than_max_memory_runs_alone(workers, backlog):
    await backlog("declared async", 3, megabytes=1, seconds=0.05)
    await workers.start("--max-memory-mb", 140)
    assert peak(await workers.ledger.wait_for("ran", 3)) == 1


async def test_what_a_handler_took_is_shared_through_the_database(workers, backlog, conn):
    await backlog("plain", 1, seconds=0.1)
    await workers.start("--max-jobs", 1)
    size = await eventually(lambda: conn.fetchval("SELECT max(peak_bytes) FROM handler_minutes"))
    assert 125 <= size >> 20 <= 140


@pytest.mark.parametrize("handler", ["async", pytest.param("plain", marks=slow)])
async def test_a_brief_peak_is_learned_though_the_process_has_been_larger_before(env, backlog, handler):
    source = SOURCE + "earlier = b'x' * (300 << 20); del earlier"
    async with worker_processes(env.dsn, env.schema, source=source) as workers:
        await backlog(handler, 16, seconds=0.001)
        await workers.start("--max-memory-mb", 900)
        assert highest(await workers.ledger.wait_for("ran", 16)) <= 900


@slow
async def test_large_payloads_are_counted_before_they_are_claimed(app, workers):
    @app.job
    async def read(text: str): ...

    text = "x" * (50 << 20)
    for _ in range(30):
        await read.dispatch(text)
    await workers.start("--max-memory-mb", 1000)
    assert highest(await workers.ledger.wait_for("ran", 30, timeout=90)) <= 1000
