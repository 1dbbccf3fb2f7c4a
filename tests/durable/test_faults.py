"""Real workers that are killed, frozen or stopped in the middle of a function."""

import asyncio
import os
import random

import pytest

from queuety_async import Queuety, WorkflowFailed, current
from tests.support.ledger import VARIABLE, Ledger, note
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

LEASE = 1.5
app = Queuety(schema=os.environ.get("QUEUETY_SCHEMA", "queuety"))


@pytest.fixture
def queuety_app():
    return app


@pytest.fixture
async def workers(env, conn):
    await conn.execute("CREATE TABLE effects (run bigint, number integer, pid integer)")
    async with worker_processes(env.dsn, env.schema, module=__name__) as workers:
        yield workers


async def write(number):
    connection = await current().transaction()
    insert = f'INSERT INTO "{app.db.settings.schema}".effects VALUES ($1, $2, $3)'
    await connection.execute(insert, current().workflow_id, number, os.getpid())
    note("wrote", number=number, attempt=current().attempt)
    return os.getpid()


async def write_and_wait(number):
    pid = await write(number)
    await eventually(lambda: Ledger(os.environ[VARIABLE]).entries("open", to=pid), timeout=60)
    return pid


@app.job(max_attempts=20)
async def called(number: int) -> int:
    return await write(number)


@app.durable
async def gated(max_attempts: int = 3) -> list[int]:
    return [
        await called(1),
        await current().step("before", lambda: write(2)),
        await current().step("gated", lambda: write_and_wait(3), max_attempts=max_attempts),
        await current().step("after", lambda: write(4)),
    ]


@app.durable
async def long(rounds: int) -> None:
    for number in range(0, 3 * rounds, 3):
        await current().step("one", lambda n=number: write(n), max_attempts=20)
        two = current().step("two", lambda n=number: write(n + 1), max_attempts=20)
        await asyncio.gather(two, called(number + 2), asyncio.sleep(0.01))


async def note_and_wait(number):
    note("made", number=number)
    if number == 2:
        await eventually(lambda: Ledger(os.environ[VARIABLE]).entries("open", to=os.getpid()), timeout=60)
    return os.getpid()


@app.durable
async def without_transactions() -> list[int]:
    return [await current().step("step", lambda n=number: note_and_wait(n)) for number in (1, 2, 3)]


async def effects(conn):
    return [tuple(row) for row in await conn.fetch("SELECT number, pid FROM effects ORDER BY number")]


@pytest.mark.parametrize("fault", ["kill", pytest.param("freeze", marks=pytest.mark.slow)])
async def test_only_the_step_that_was_running_is_made_again_and_it_writes_once(conn, workers, fault):
    first = await workers.start("--lease", LEASE)
    run = await gated.dispatch()
    await workers.ledger.wait_for("wrote", number=3)
    await first.kill() if fault == "kill" else first.freeze()
    heir = await workers.start("--lease", LEASE)
    await workers.ledger.wait_for("wrote", number=3, attempt=2)
    if fault == "freeze":
        workers.ledger.note("open", to=first.pid)
        first.thaw()
        await first.prints("lease")
    workers.ledger.note("open", to=heir.pid)

    pids = await run.result(timeout=30)
    assert pids[:3] == [first.pid, first.pid, heir.pid]
    assert await effects(conn) == list(enumerate(pids, 1))
    assert [entry.number for entry in workers.ledger.entries("wrote")] == [1, 2, 3, 3, 4]


@pytest.mark.slow
async def test_a_frozen_workers_late_result_is_not_recorded_and_starts_no_step(workers):
    first = await workers.start("--lease", LEASE)
    run = await without_transactions.dispatch()
    await workers.ledger.wait_for("made", number=2)
    first.freeze()
    heir = await workers.start("--lease", LEASE)
    await eventually(lambda: len(workers.ledger.entries("made", number=2)) == 2, timeout=30)
    workers.ledger.note("open", to=first.pid)
    first.thaw()
    await first.prints("lease")
    workers.ledger.note("open", to=heir.pid)

    assert await run.result(timeout=30) == [first.pid, heir.pid, heir.pid]
    assert [entry.number for entry in workers.ledger.entries("made")] == [1, 2, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "terminate"])
async def test_a_step_with_one_attempt_is_never_begun_twice(workers, fault):
    first = await workers.start("--lease", LEASE, "--drain-timeout", 0.1)
    run = await gated.dispatch(max_attempts=1)
    await workers.ledger.wait_for("wrote", number=3)
    await getattr(first, fault)()
    await workers.start("--lease", LEASE)
    with pytest.raises(WorkflowFailed, match=r"The step 'gated' failed.*its worker died"):
        await run.result(timeout=30)
    assert len(workers.ledger.entries("wrote", number=3)) == 1


@pytest.mark.slow
async def test_a_worker_that_drains_hands_a_function_over_between_two_steps(conn, workers):
    first = await workers.start()
    run = await gated.dispatch(max_attempts=1)
    await workers.ledger.wait_for("wrote", number=3)
    stopping = asyncio.create_task(first.terminate())
    await eventually(lambda: conn.fetchval("SELECT status = 'draining' FROM worker_status"))
    workers.ledger.note("open", to=first.pid)
    assert await stopping == 0
    heir = await workers.start()
    assert await run.result(timeout=30) == [first.pid, first.pid, first.pid, heir.pid]


@pytest.mark.slow
async def test_every_write_happens_once_while_workers_are_killed_frozen_and_cut_off(conn, workers):
    chance, rounds = random.Random(7), 60
    fleet = [await workers.start("--lease", LEASE) for _ in range(2)]
    runs = [await long.dispatch(rounds) for _ in range(6)]
    count = "SELECT count(*) FROM effects"
    for turn, fault in enumerate(["kill", "cut", "freeze"] * 2, 1):
        await eventually(lambda turn=turn: conn.fetchval(f"SELECT ({count}) > $1", turn * 130), timeout=60)
        victim = chance.choice(fleet)
        if fault == "kill":
            await victim.kill()
            fleet[fleet.index(victim)] = await workers.start("--lease", LEASE)
        elif fault == "cut":
            await conn.execute(
                "SELECT pg_terminate_backend(backend_pid) FROM workers WHERE pid = $1", victim.pid
            )
        else:
            victim.freeze()
            await asyncio.sleep(2 * LEASE)
            victim.thaw()
    for run in runs:
        await run.result(timeout=60)
    distinct = "SELECT count(DISTINCT (run, number)) FROM effects"
    assert await conn.fetchval(count) == await conn.fetchval(distinct) == 6 * 3 * rounds
