import json

import asyncpg
import pytest

from queuety_async.cli.commands import doctor
from queuety_async.localdb import throwaway
from tests.support.pgbouncer import pgbouncer

LISTENING = "from queuety_async import Queuety\napp = Queuety({!r}, listen_dsn={!r})"


async def examined(queuety, *arguments):
    """The exit code, and by check the findings that are not ok."""
    answer = await queuety.run("doctor", "--json", *arguments)
    found = {}
    for each in json.loads(answer.out):
        if each["status"] != "ok":
            found.setdefault(each["check"], []).append(f"{each['status']}: {each['detail']}")
    return answer.code, found


@pytest.fixture(scope="module")
def server():
    with throwaway({"max_prepared_transactions": "1", "fsync": "off"}) as server:
        yield server


async def test_a_healthy_database_passes_every_check(queuety):
    lines = (await queuety("doctor")).out.splitlines()
    checks = ["connection", "schema", "wake-ups", "transactions", "workers", "jobs", "schedules"]
    assert [line.split()[:2] for line in lines] == [["ok", check] for check in checks]


async def test_it_finds_a_database_that_cannot_be_reached(offline, tmp_path):
    code, found = await examined(offline, "--dsn", f"postgresql://me:hunter2@/app?host={tmp_path}")
    assert (code, list(found)) == (1, ["connection"])
    assert "Can't connect" in found["connection"][0]
    assert "hunter2" not in str(found)


async def test_it_finds_a_server_that_is_too_old(queuety, monkeypatch):
    monkeypatch.setattr(doctor, "OLDEST_SERVER", 999)
    assert "too old" in (await examined(queuety))[1]["connection"][0]


@pytest.mark.slow
async def test_it_finds_a_standby(offline):
    with throwaway() as server:
        server.stop()
        (server.data_directory / "standby.signal").touch(0o644)
        server.start()
        code, found = await examined(offline, "--dsn", server.dsn)
    assert code == 1
    assert "standby" in found["connection"][0]


async def test_it_finds_a_schema_that_is_missing_or_too_new(queuety, conn):
    code, found = await examined(queuety, "--schema", "absent")
    assert (code, list(found)) == (1, ["schema"])
    assert "queuety migrate" in found["schema"][0]
    await conn.execute("UPDATE schema_version SET version = 99, oldest_code = 99")
    assert "Upgrade queuety-async" in (await examined(queuety))[1]["schema"][0]


@pytest.mark.slow
async def test_it_finds_that_a_pooler_passes_no_wake_ups(offline, server, write_module):
    await offline("migrate", "--dsn", server.dsn)
    with pgbouncer(server) as pooler:
        code, found = await examined(offline, "--dsn", pooler.dsn)
        assert (code, list(found)) == (0, ["wake-ups"])
        assert "listen_dsn" in found["wake-ups"][0]
        assert await examined(offline, "--app", write_module(LISTENING.format(pooler.dsn, server.dsn))) == (
            0,
            {},
        )


async def test_it_finds_wake_ups_that_go_to_another_database(queuety, env, server, write_module, monkeypatch):
    monkeypatch.setattr("queuety_async.store.listener.TRIAL_TIMEOUT", 0.05)
    _, found = await examined(queuety, "--app", write_module(LISTENING.format(env.dsn, server.dsn)))
    assert "did not arrive" in found["wake-ups"][0]


async def test_it_finds_an_old_transaction(queuety, conn):
    async with conn.transaction(isolation="repeatable_read"):
        await conn.execute("SELECT 'a secret'")
        assert await examined(queuety) == (0, {})
        code, found = await examined(queuety, "--transaction-age", "1ms")
    assert code == 0
    assert any(f"pg_terminate_backend({conn.get_server_pid()})" in each for each in found["transactions"])
    assert "secret" not in str(found)


async def test_it_finds_a_prepared_transaction_that_was_left(offline, server):
    conn = await asyncpg.connect(server.dsn)
    await conn.execute("BEGIN; PREPARE TRANSACTION 'left'")
    try:
        _, found = await examined(offline, "--dsn", server.dsn, "--transaction-age", "1ms")
    finally:
        await conn.execute("ROLLBACK PREPARED 'left'")
        await conn.close()
    assert "ROLLBACK PREPARED 'left'" in found["transactions"][0]


async def test_it_finds_jobs_that_no_live_worker_can_run_even_behind_a_pause(queuety, app):
    @app.job(queue="exports")
    async def export(): ...

    await app.queues.pause("exports")
    await export.options(delay=3600).dispatch()
    assert await examined(queuety) == (0, {})
    job = await export.dispatch()
    async with app.worker(queues=["default"]):
        code, found = await examined(queuety)
        async with app.worker():
            assert await examined(queuety) == (0, {})
    assert code == 1
    assert f"'export' in the queue 'exports' (1, such as job {job.id})" in found["jobs"][0]


async def test_it_names_the_cure_for_a_handler_that_was_renamed(queuety, app, open_app):
    await (await open_app()).job(lambda: None, name="thumb").dispatch()
    app.job(lambda: None, name="thumbnail")
    async with app.worker():
        _, found = await examined(queuety)
    assert "keep the old name with name=" in found["jobs"][0]


async def test_it_finds_a_schedule_that_a_rollback_has_left_behind(queuety, env, app, open_app):
    newer = await open_app()
    newer.schedule("new digest", newer.job(lambda: None, name="digest").bind(), every=60)
    await newer.worker().flush()
    assert await examined(queuety) == (0, {})
    await env.advance(120)
    await app.worker().flush()
    code, found = await examined(queuety)
    assert (code, list(found)) == (0, ["schedules"])
    assert "queuety schedule remove 'new digest'" in found["schedules"][0]
    await queuety("schedule", "pause", "new digest")
    assert await examined(queuety) == (0, {})


async def test_it_finds_jobs_that_need_more_than_a_whole_budget(queuety, app):
    @app.job(cost_units=5)
    async def export(): ...

    await export.dispatch()
    await app.queues.set_budget("default", 4)
    async with app.worker():
        code, found = await examined(queuety)
    assert code == 1
    assert "whole budget of 4" in found["jobs"][0]
