"""What the real 0.1.0 stored is finished by this release."""

from types import SimpleNamespace

import pytest

from queuety_async import JobFailed, WorkflowFailed
from queuety_async.testing.environment import Environment
from tests.support.waiting import eventually, reaches
from tests.upgrades import every_kind_of_work

STORED = {
    "job_status": "SELECT * FROM job_status ORDER BY id",
    "workflow_status": "SELECT * FROM workflow_status ORDER BY id",
    "machine_status": "SELECT * FROM machine_status ORDER BY id",
    "workflow_events": "SELECT * FROM workflow_events ORDER BY workflow_id, position",
    "budget_usage": "SELECT kind, name, budget, active_units, rate, rate_used, is_paused FROM budget_usage "
    "ORDER BY kind, name",
}


async def test_work_of_every_kind_is_finished_after_the_upgrade(
    queuety_dsn, schema, admin, processes, start_0_1_0
):
    ledger = processes.ledger
    old = await start_0_1_0(every_kind_of_work.__file__)
    [ready] = await ledger.wait_for("ready", timeout=60)
    await old.kill()
    ids = SimpleNamespace(**ready.ids)
    await admin.execute("""SELECT dispatch('answer', '{"tenant": "sql"}')""")
    before = {view: await admin.fetch(query) for view, query in STORED.items()}

    work = every_kind_of_work.build(queuety_dsn, schema, ledger, stalls=False)
    async with work.app as app:
        for view, rows in before.items():
            after = await admin.fetch(STORED[view])
            assert [{column: row[column] for column in rows[0].keys()} for row in after] == [  # noqa: SIM118
                dict(row) for row in rows
            ]
        clock = Environment(app, queuety_dsn, schema)
        async with app.worker(concurrency=20):
            await check_limits_still_hold(app, ids)
            # The dead worker's lease is over, and the server has been up for longer than a lease.
            await admin.execute(
                "UPDATE workers SET lease = '1 second', lease_until = now() WHERE pid = $1", old.pid
            )
            await finish_running_work(app, ids, ledger)
            await finish_waiting_runs(app, ids)
            await check_finished_work(work, ids)
            await finish_timed_work(work, ids, clock, ledger)
        unfinished = "SELECT count(*) FROM job_status WHERE status IN ('pending', 'scheduled', 'processing')"
        assert await admin.fetchval(unfinished) == 0
    numbers = [entry.number for entry in ledger.entries("doubled")]
    assert sorted(numbers) == [1, 2, 3, 4, 5, 6, 7, 8, 1000]


async def check_limits_still_hold(app, ids):
    async def reason(job_id):
        return (await app.jobs.get(job_id).explain()).reason

    assert await reason(ids.over_budget) == "group_budget"
    assert await reason(ids.over_rate) == "group_rate"
    assert await reason(ids.paused) == "queue_paused"
    await app.queues.resume("held")
    assert await app.jobs.get(ids.paused).result(timeout=20) == 10


async def finish_running_work(app, ids, ledger):
    job = app.jobs.get(ids.running)
    assert await job.result(timeout=20) == "ACME"
    assert len(ledger.entries("asked", job=job.id)) == 1
    assert (await job.status()).spend == 7
    assert [chunk.data async for chunk in job.stream()] == [1, 2]
    assert await job.artifacts() == {"attempt 1": "ACME", "attempt 2": "ACME"}
    assert await app.jobs.get(ids.over_budget).result(timeout=20) == "ACME"

    fan_out = app.workflows.get(ids.fan_out)
    assert (await fan_out.result(timeout=20))["total"] == 14
    assert sorted(entry.item for entry in ledger.entries("squared")) == [1, 2, 3]

    # One agent had spent 40 of the tree's 100, so only one of the other two can have its 40.
    tree = app.workflows.get(ids.tree)
    assert len((await tree.result(timeout=20))["agent_results"]) == 2
    assert (await tree.status()).budget.tree_spend == 80

    with pytest.raises(WorkflowFailed, match="declined"):
        await app.workflows.get(ids.compensating_run).result(timeout=20)
    assert len(ledger.entries("released")) == 1

    async def has_replied():
        return (await app.machines.get(ids.machine).status()).state["replies"] == ["first", "second"]

    await eventually(has_replied)


async def finish_waiting_runs(app, ids):
    waiting, paused = app.workflows.get(ids.waiting_run), app.workflows.get(ids.paused_run)
    [child] = await app.workflows.list(parent_id=ids.parent_run)
    await paused.resume()
    for run in (waiting, paused, app.workflows.get(child.id)):
        await run.signal("approve", {"by": "Ana"})
        assert await run.result(timeout=20) == {"reserved": True, "by": "Ana"}
        assert (await run.status()).budget.spend == 10
        assert [chunk.data async for chunk in run.stream()] == ["reserved", "reserved"]
    assert (await app.workflows.get(ids.parent_run).result(timeout=20))["inner"]["by"] == "Ana"
    assert list((await app.workflows.get(ids.following_run).result(timeout=20))["results"]) == [
        str(waiting.id)
    ]


async def check_finished_work(work, ids):
    app = work.app
    assert await app.jobs.get(ids.completed).result(timeout=0) == 2
    for job_id, result in ((ids.buried, "mended"), (ids.cancelled, 4)):
        with pytest.raises(JobFailed):
            await app.jobs.get(job_id).result(timeout=0)
        await app.jobs.get(job_id).retry()
        assert await app.jobs.get(job_id).result(timeout=20) == result

    run = await work.plain.idempotency_key("k").dispatch({})
    assert (run.id, run.created) == (ids.completed_run, False)
    assert (await run.status()).definition_hash == work.plain.definition_hash
    assert await run.state_at(1) == await run.result(timeout=0) == {"n": 1, "reserved": True}
    assert await run.artifacts() == {"receipt": {"number": 1}}
    assert [each.id for each in await app.workflows.list(tags={"a": "b"})] == [run.id]
    assert await (await run.fork(at=0)).result(timeout=20) == {"n": 1, "reserved": True}

    failed = app.workflows.get(ids.failed_run)
    await failed.retry()
    assert await failed.result(timeout=20) == {"reserved": True, "paid": True}


async def finish_timed_work(work, ids, clock, ledger):
    app = work.app
    assert (await work.double.options(unique="once").dispatch(3)).id == ids.delayed
    await clock.advance(601)
    results = {ids.delayed: 6, ids.after: 8, ids.backing_off: 2, ids.retrying_later: "let through"}
    assert {job_id: await app.jobs.get(job_id).result(timeout=20) for job_id in results} == results
    assert await app.workflows.get(ids.sleeping_run).result(timeout=20) == {"heard": True}
    assert (await app.jobs.get(ids.over_rate).status()).status == "pending"
    await clock.advance(3000)
    assert await app.jobs.get(ids.over_rate).result(timeout=20) == 16
    assert (await reaches(app.machines.get(ids.machine), "completed")).current_state == "closed"
    await ledger.wait_for("doubled", number=1000)

    async def has_ended_the_last_job():
        return all(job.status == "completed" for job in await app.jobs.list(name="double"))

    await eventually(has_ended_the_last_job)
