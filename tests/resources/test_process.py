"""One worker as a process: signals, and an exit that nothing can hold up."""

import signal

import pytest

from tests.support.waiting import eventually
from tests.support.workers import worker_processes

SOURCE = """
from contextlib import asynccontextmanager, suppress
from pathlib import Path

async def allowed():
    while not Path("go").exists():
        await asyncio.sleep(0.01)

@asynccontextmanager
async def resources():
    note("opening", loop=type(asyncio.get_running_loop()).__module__)
    if "OPENS_SLOWLY" in os.environ:
        await allowed()
    yield
    note("closed")

app = Queuety(schema=os.environ["QUEUETY_SCHEMA"], resources=resources)

@app.job
async def waits():
    note("began")
    await allowed()

@app.job
def threaded():
    note("began")
    time.sleep(600)

@app.job
async def leaves_a_thread():
    note("began")
    await asyncio.to_thread(time.sleep, 600)

@app.job
async def stubborn():
    note("began")
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(600)

@app.job
async def blocks_the_loop():
    note("began")
    time.sleep(600)

@app.job
async def blocks_in_native_code():
    import hashlib
    note("began")
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)

@app.job
async def hears_hangups():
    import signal
    heard = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, heard.set)
    note("began")
    await heard.wait()

def end_children(method):
    import multiprocessing
    processes = multiprocessing.get_context(method)
    with processes.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        pool.apply_async(time.sleep, [600])
        time.sleep(0.05)
    statuses = set()
    for _ in range(20 if method == "fork" else 1):  # the signal may come before the child has run at all
        child = processes.Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join()
        statuses.add(child.exitcode)
    return list(statuses)

app.job(end_children, name="in a thread")

@app.job(name="on the loop")
async def end_children_on_the_loop(method):
    return end_children(method)
"""


@pytest.fixture
async def workers(env):
    async with worker_processes(env.dsn, env.schema, source=SOURCE) as workers:
        yield workers


@pytest.fixture
def busy_worker(app, workers):
    async def start(handler, *flags):
        job = await app.job(lambda: None, name=handler).dispatch()
        worker = await workers.start(*flags)
        await workers.ledger.wait_for("began")
        return worker, job

    return start


async def draining(conn):
    await eventually(lambda: conn.fetchval("SELECT status = 'draining' FROM worker_status"))


async def test_a_signal_drains_and_closes_the_app(workers, busy_worker, conn):
    worker, job = await busy_worker("waits")
    worker.send(signal.SIGINT)
    await draining(conn)
    (workers.directory / "go").touch()
    assert await worker.wait() == 0
    assert (await job.status()).status == "completed"
    assert workers.ledger.entries("closed")
    assert workers.ledger.entries("opening", loop="uvloop")


async def test_a_second_signal_skips_the_drain(busy_worker, conn):
    worker, job = await busy_worker("waits", "--drain-timeout", 600)
    worker.send(signal.SIGTERM)
    await draining(conn)
    assert await worker.terminate() == 0
    status = await job.status()
    assert (status.status, status.attempts) == ("pending", 0)


async def test_a_signal_during_start_up_ends_the_worker_before_it_claims(app, workers, conn):
    await app.job(lambda: None, name="waits").dispatch()
    worker = await workers.start(OPENS_SLOWLY="1")
    await workers.ledger.wait_for("opening")
    worker.send(signal.SIGTERM)
    (workers.directory / "go").touch()
    assert await worker.wait() == 0
    assert not workers.ledger.entries("began")
    assert not await conn.fetch("SELECT * FROM worker_status")


@pytest.mark.parametrize(
    "handler",
    ["stubborn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("threaded", "leaves_a_thread"))],
)
@pytest.mark.slow
async def test_the_process_exits_though_a_handler_never_ends(busy_worker, handler):
    worker, _ = await busy_worker(handler, "--drain-timeout", 0)
    assert await worker.terminate() == 0


@pytest.mark.slow
async def test_the_process_exits_though_its_loop_is_blocked(busy_worker):
    worker, _ = await busy_worker("blocks_the_loop", "--drain-timeout", 0)
    assert await worker.terminate() == 1
    assert "would not stop in time" in worker.output


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["blocks_the_loop", "blocks_in_native_code"])
async def test_a_second_signal_ends_a_process_whose_loop_is_blocked(busy_worker, handler):
    worker, _ = await busy_worker(handler, "--drain-timeout", 600)
    worker.send(signal.SIGINT)
    assert await worker.terminate() == 1


async def test_the_app_can_handle_other_signals_on_the_loop(busy_worker):
    worker, job = await busy_worker("hears_hangups")
    worker.send(signal.SIGHUP)
    await job.result(20)


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("fork", ()),
        pytest.param("fork", ("--workers", 1), marks=pytest.mark.slow),
        pytest.param("spawn", ("--workers", 1), marks=pytest.mark.slow),
        pytest.param("forkserver", (), marks=pytest.mark.slow),
    ],
)
async def test_a_handler_can_terminate_processes_of_its_own(app, workers, conn, method, flags):
    worker = await workers.start(*flags)
    for name in ("in a thread", "on the loop"):
        job = await app.job(lambda method: None, name=name).dispatch(method)
        assert await job.result(20) == [-signal.SIGTERM]
    assert await conn.fetchval("SELECT status FROM worker_status") == "working"
    assert await worker.terminate() == 0
