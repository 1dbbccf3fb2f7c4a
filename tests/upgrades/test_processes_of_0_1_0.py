"""0.1.0 and this release never work on one schema together."""

import asyncio

import pytest

from queuety_async import Queuety, SchemaMismatch
from queuety_async.testing.environment import drop_schema
from tests.support.waiting import eventually

APP = """
import asyncio, os, pathlib
from queuety_async import Queuety
from tests.support.ledger import note

dsn = os.environ["QUEUETY_DSN"] + os.environ.get("DSN_OPTIONS", "")
app = Queuety(dsn, schema=os.environ["QUEUETY_SCHEMA"])

@app.job
async def work() -> None:
    note("started")
    await asyncio.Event().wait()

@app.step
async def step(state): ...

async def told_to_go_on():
    while not pathlib.Path("go on").exists():
        await asyncio.sleep(0.01)
"""
WORKER = """
async def main():
    async with app, app.worker(lease=2):
        await work.dispatch()
        await asyncio.Event().wait()
asyncio.run(main())
"""
WEB_PROCESS = """
async def main():
    async with app:
        job = await work.dispatch()
        run = await app.workflow("waits").wait_for_signal("go").then(step).dispatch({})
        note("serving")
        await told_to_go_on()
        calls = [
            work.dispatch(), work.options(delay=5).dispatch(), work.options(unique=True).dispatch(),
            app.jobs.dispatch_many([work.bind(), work.bind()]), job.cancel(), run.signal("go"), run.cancel(),
            app.workflow("other").then(step).dispatch({}), app.groups.set_budget("a", 1),
            app.worker().flush(),
        ]
        for number, call in enumerate(calls):
            try:
                await asyncio.wait_for(call, 2)
                note("stored", number=number)
            except Exception as error:
                note("failed", error=repr(error))
asyncio.run(main())
"""


async def upgrade(dsn, schema):
    async with Queuety(dsn, schema=schema):
        pass


async def test_a_live_worker_is_named_and_the_upgrade_follows_its_death(
    queuety_dsn, schema, admin, processes, start_0_1_0
):
    worker = await start_0_1_0("-c", APP + WORKER)
    await processes.ledger.wait_for("started")
    with pytest.raises(SchemaMismatch, match=rf"0\.1\.0 uses it: worker 1 \(process {worker.pid} on .*Stop"):
        await upgrade(queuety_dsn, schema)
    assert await admin.fetchval("SELECT version FROM schema_version") == 1
    await worker.kill()
    await asyncio.gather(*(upgrade(queuety_dsn, schema) for _ in range(5)))

    too_old = await start_0_1_0("-c", APP + WORKER)
    await too_old.prints("SchemaMismatch")


@pytest.mark.slow
async def test_a_live_web_process_is_named(queuety_dsn, schema, processes, start_0_1_0):
    web = await start_0_1_0("-c", APP + WEB_PROCESS)
    await processes.ledger.wait_for("serving")
    with pytest.raises(SchemaMismatch, match=r"0\.1\.0 uses it: connection \d+ \(of "):
        await upgrade(queuety_dsn, schema)
    await upgrade(queuety_dsn, f"{schema}_neighbour")
    await drop_schema(queuety_dsn, f"{schema}_neighbour")
    await web.kill()
    await upgrade(queuety_dsn, schema)


async def upgrade_unseen(process, dsn, schema, admin):
    """Upgrade while the process is frozen and has no connection."""
    process.freeze()
    await admin.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1", schema
    )
    await upgrade(dsn, schema)


def named_after(schema, dsn):
    return f"{'&' if '?' in dsn else '?'}application_name={schema}"


@pytest.mark.slow
async def test_a_web_process_that_was_not_seen_can_store_nothing(
    queuety_dsn, schema, admin, processes, start_0_1_0
):
    async def stored():
        views = ("job_status", "workflow_status", "workflow_events", "budget_usage")
        return [await admin.fetch(f"SELECT * FROM {view}") for view in views]

    web = await start_0_1_0("-c", APP + WEB_PROCESS, DSN_OPTIONS=named_after(schema, queuety_dsn))
    await processes.ledger.wait_for("serving")
    await upgrade_unseen(web, queuety_dsn, schema, admin)
    before = await stored()
    web.thaw()
    (processes.directory / "go on").touch()
    await processes.ledger.wait_for("failed", 10, timeout=60)
    assert await stored() == before


@pytest.mark.slow
async def test_a_worker_that_was_not_seen_loses_its_job_and_claims_no_other(
    queuety_dsn, schema, admin, processes, start_0_1_0
):
    old = await start_0_1_0("-c", APP + WORKER, DSN_OPTIONS=named_after(schema, queuety_dsn))
    await processes.ledger.wait_for("started")
    await upgrade_unseen(old, queuety_dsn, schema, admin)
    old.thaw()
    app = Queuety(queuety_dsn, schema=schema)

    @app.job
    async def work() -> None: ...

    async with app:
        await work.dispatch()
        await old.prints("does not exist")
        async with app.worker():
            await eventually(lambda: admin.fetchval("SELECT bool_and(status = 'completed') FROM job_status"))
    assert len(processes.ledger.entries("started")) == 1
