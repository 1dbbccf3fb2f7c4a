"""SIGTERM to a real process."""

import asyncio
import signal
import time

import pytest

from tests.faults import remote
from tests.support.waiting import eventually


@pytest.fixture
def queuety_app():
    return remote.app


async def start_draining(worker, conn):
    worker.send(signal.SIGTERM)
    await eventually(lambda: conn.fetchval("SELECT count(*) FROM workers WHERE status = 'draining'"))


async def waiting(job):
    status = await job.status()
    return status.status, status.attempts


async def test_sigterm_stops_claiming_and_lets_running_jobs_finish(conn, workers):
    worker = await workers.start()
    running = await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    await start_draining(worker, conn)
    late = await remote.quick.dispatch()
    workers.ledger.note("open", to=worker.pid)

    assert await worker.wait() == 0
    assert await running.result(timeout=0) == worker.pid
    assert await waiting(late) == ("pending", 0)
    assert await conn.fetchval("SELECT count(*) FROM workers") == 0


async def test_jobs_that_outlast_the_drain_are_released_without_spending_an_attempt(workers):
    worker = await workers.start("--drain-timeout", 0.1)
    job = await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    assert await worker.terminate() == 0
    assert workers.ledger.entries("stopped")
    assert await waiting(job) == ("pending", 0)


async def test_a_second_signal_skips_the_drain(conn, workers):
    worker = await workers.start("--drain-timeout", 3600)
    job = await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    await start_draining(worker, conn)
    assert await worker.terminate() == 0
    assert await waiting(job) == ("pending", 0)


@pytest.mark.slow
async def test_the_lease_is_renewed_to_the_end_of_the_drain(conn, workers):
    worker = await workers.start("--lease", 1.5, "--drain-timeout", 3600)
    job = await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    await start_draining(worker, conn)
    await workers.start()
    await asyncio.sleep(4)
    workers.ledger.note("open", to=worker.pid)
    assert await job.result(timeout=20) == worker.pid
    assert len(workers.ledger.entries("started")) == 1


@pytest.mark.slow
async def test_a_thread_that_never_ends_neither_holds_the_exit_nor_loses_an_attempt(workers):
    worker = await workers.start("--drain-timeout", 0.1, "--lease", 3600)
    job = await remote.blocks_a_thread.options(max_attempts=2).dispatch()
    await workers.ledger.wait_for("started")
    await worker.terminate()
    heir = await workers.start()
    await workers.ledger.wait_for("started", pid=heir.pid)
    assert (await job.status()).attempts == 1


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["down", "silent"])
async def test_sigterm_meets_its_deadline_without_a_database(server, network, workers, outage):
    worker = await workers.start("--drain-timeout", 1, QUEUETY_DSN=network.dsn)
    await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    try:
        await asyncio.to_thread(server.stop, "immediate") if outage == "down" else network.silence()
        began = time.monotonic()
        assert await worker.terminate() == 0
        assert time.monotonic() - began < 1 + 5 + 2, "the drain, the time to leave, and a busy machine"
        assert workers.ledger.entries("stopped")
        assert "Traceback" not in worker.output
    finally:
        await asyncio.to_thread(server.start)
