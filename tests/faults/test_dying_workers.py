"""Worker processes that are killed, frozen, cut off or blocked."""

import asyncio
import os
import signal

import pytest

from tests.faults import remote
from tests.support.waiting import eventually, reaches

LEASE = 1.5


@pytest.fixture
def queuety_app():
    return remote.app


async def end_leases(env, conn, pid):
    """A clock that is moved spares the workers that are still connected, so wait until this one is not."""
    gone = "SELECT count(*) = 0 FROM workers w, pg_stat_activity a WHERE a.pid = backend_pid AND w.pid = $1"
    await eventually(lambda: conn.fetchval(gone, pid))
    await env.advance(31)


async def test_a_killed_step_runs_elsewhere_and_its_run_moves_once(env, conn, workers):
    doomed = await workers.start()
    run = await remote.two_steps.dispatch({})
    await workers.ledger.wait_for("started")
    await doomed.kill()
    heir = await workers.start()
    workers.ledger.note("open", to=heir.pid)
    await (await remote.quick.dispatch()).result(timeout=20)
    assert len(workers.ledger.entries("started")) == 1, "the lease has not ended yet"

    await end_leases(env, conn, doomed.pid)

    assert await run.result(timeout=20) == {"trail": ["first", "second"]}
    budget = (await run.status()).budget
    assert (budget.transitions, budget.cost_units) == (2, 6)
    assert len(workers.ledger.entries("first")) == 1
    assert await conn.fetchval("SELECT array_agg(pid) FROM effects") == [heir.pid]
    assert await (await remote.held.dispatch()).result(timeout=20) == heir.pid, "its units are free"


@pytest.mark.slow
async def test_a_pool_takes_back_a_killed_childs_jobs_without_waiting_for_the_lease(workers):
    await workers.start("--workers", 1, "--lease", 3600)
    job = await remote.held.dispatch()
    [start] = await workers.ledger.wait_for("started")
    os.kill(start.pid, signal.SIGKILL)
    [again] = await workers.ledger.wait_for("started", attempt=2)
    workers.ledger.note("open", to=again.pid)
    assert await job.result(timeout=20) == again.pid


@pytest.mark.slow
async def test_a_frozen_worker_stops_its_handlers_and_can_store_nothing_late(conn, workers):
    frozen = await workers.start("--lease", LEASE)
    jobs = [await remote.obstinate.dispatch(writes) for writes in (False, True)]
    await workers.ledger.wait_for("started", 2)
    frozen.freeze()
    heir = await workers.start()
    await workers.ledger.wait_for("started", 2, pid=heir.pid)

    frozen.thaw()
    await workers.ledger.wait_for("stopped", 2, pid=frozen.pid)
    await workers.ledger.wait_for("refused", 6)
    assert await frozen.terminate() == 0
    assert [(await job.status()).status for job in jobs] == ["processing"] * 2

    workers.ledger.note("open", to=heir.pid)
    assert [await job.result(timeout=20) for job in jobs] == [heir.pid] * 2
    assert [(await job.status()).spend for job in jobs] == [0, 0]
    assert await conn.fetchval("SELECT array_agg(pid) FROM effects") == [heir.pid]


@pytest.mark.slow
async def test_a_frozen_workers_transaction_does_not_keep_its_rows_from_the_next_attempt(conn, workers):
    await conn.execute("INSERT INTO effects VALUES (0)")
    frozen = await workers.start("--lease", LEASE)
    job = await remote.locks_a_row.dispatch()
    await workers.ledger.wait_for("started")
    frozen.freeze()
    heir = await workers.start()
    workers.ledger.note("open", to=heir.pid)
    assert await job.result(timeout=20) == heir.pid
    assert await conn.fetchval("SELECT pid FROM effects") == heir.pid


@pytest.mark.slow
async def test_a_cut_off_worker_stops_before_its_job_starts_elsewhere_and_later_rejoins(workers, network):
    cut_off = await workers.start("--lease", 4, QUEUETY_DSN=network.dsn)
    job = await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    network.silence()
    heir = await workers.start()
    [again] = await workers.ledger.wait_for("started", pid=heir.pid)
    [stopped] = workers.ledger.entries("stopped")
    assert stopped.at < again.at

    network.resume()
    workers.ledger.note("open", to=heir.pid)
    assert await job.result(timeout=20) == heir.pid
    await heir.terminate()
    assert await (await remote.quick.dispatch()).result(timeout=20) == cut_off.pid


@pytest.mark.slow
async def test_a_worker_frozen_before_it_reads_a_large_claim_holds_up_nobody(app, conn, workers):
    frozen = await workers.start("--lease", LEASE)
    await (await remote.quick.dispatch()).result(timeout=20)
    waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = $1 AND query LIKE '%.exchange\\_%'"
    large = remote.quick.options(concurrency_group="one", concurrency_limit=50).bind("x" * 60_000)
    async with conn.transaction():
        # Holds its next claim back, until it is frozen and the jobs are there.
        await conn.execute("ALTER SEQUENCE claims OWNED BY NONE")
        await eventually(lambda: _count(app, waits, "relation"))
        frozen.freeze()
        jobs = await app.jobs.dispatch_many([large] * 50, connection=conn)
    await eventually(lambda: _count(app, waits, "ClientWrite"))

    heir = await workers.start("--lease", 4)
    assert {await job.result(timeout=20) for job in jobs} == {heir.pid}


async def _count(app, sql, *arguments):
    return (await app.db.fetch(sql, *arguments))[0][0]


@pytest.mark.slow
async def test_a_blocked_loop_keeps_its_lease_and_a_warning_names_the_handler(workers):
    for _ in range(2):
        await workers.start("--lease", LEASE)
    job = await remote.blocks.dispatch(3 * LEASE)
    pid = await job.result(timeout=30)
    assert [start.pid for start in workers.ledger.entries("started")] == [pid]
    assert "'blocks' has blocked the event loop" in workers.with_pid(pid).output


@pytest.mark.slow
async def test_a_loop_blocked_past_the_timeout_and_the_lease_gives_its_jobs_up(workers):
    await workers.start("--lease", LEASE)
    job = await remote.blocks.options(timeout=1).dispatch(600)
    await workers.ledger.wait_for("started")
    heir = await workers.start()
    assert await job.result(timeout=30) == heir.pid


@pytest.mark.slow
@pytest.mark.parametrize("attempts", [2, 3])
async def test_a_job_that_kills_its_workers_is_buried_and_those_beside_it_are_not(
    app, env, conn, workers, attempts
):
    handlers = [remote.bystander, remote.poison, remote.bystander]
    jobs = await app.jobs.dispatch_many(one.options(max_attempts=attempts).bind() for one in handlers)
    ended = asyncio.gather(*map(reaches, jobs, ["completed", "buried", "completed"], [90] * 3))
    while not ended.done():
        worker = await workers.start()
        await eventually(lambda worker=worker: worker.returncode is not None or ended.done(), 100)
        if worker.returncode is not None:
            await end_leases(env, conn, worker.pid)

    assert "its worker died" in (await ended)[1].error
    # A last attempt that was lost beside other jobs proves nothing, so it is made again.
    assert attempts <= len(workers.ledger.entries("poisoned")) <= 3


async def lose_a_worker_beside_a_new_job(env, conn, workers):
    neighbour = await remote.obstinate.dispatch(False)
    worker = await workers.start()
    await workers.ledger.wait_for("started", 2, pid=worker.pid)
    await worker.kill()
    await neighbour.cancel()
    await end_leases(env, conn, worker.pid)


async def test_a_job_with_one_attempt_is_not_started_again_after_its_worker_died(env, conn, workers):
    job = await remote.held.options(max_attempts=1).dispatch()
    await lose_a_worker_beside_a_new_job(env, conn, workers)
    await workers.start()
    assert "its worker died" in (await reaches(job, "buried")).error
    assert len(workers.ledger.entries("started", job=job.id)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("losses", "status"), [(3, "completed"), (4, "completed"), (5, "buried")])
async def test_a_job_that_loses_workers_beside_others_is_blamed_only_at_its_fifth(
    env, conn, workers, losses, status
):
    job = await remote.held.dispatch()
    for _ in range(losses):
        await lose_a_worker_beside_a_new_job(env, conn, workers)
    heir = await workers.start()
    workers.ledger.note("open", to=heir.pid)
    await reaches(job, status)
    assert len(workers.ledger.entries("started", job=job.id)) == losses + (status == "completed")
