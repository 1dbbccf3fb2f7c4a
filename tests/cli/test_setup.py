import shutil
import tempfile

import asyncpg
import pytest

from queuety_async.testing.environment import drop_schema

APP = """
    from queuety_async import Queuety

    def clients():
        raise AssertionError("the resources were entered")

    app = Queuety(migrate=False, resources=clients, group_cost_budgets={"openai": 12})

    @app.job
    async def report(): ...

    app.schedule("nightly", report.bind(), cron="0 3 * * *", timezone="Europe/Warsaw")
"""


@pytest.fixture
async def new_schema(queuety, env, monkeypatch):
    monkeypatch.setenv("QUEUETY_SCHEMA", schema := f"{env.schema}_new")
    yield schema
    await drop_schema(env.dsn, schema)


async def test_only_migrate_installs_the_schema(queuety, new_schema, conn):
    for command in (["job", "list"], ["top"], ["queue", "pause", "a"], ["job", "dispatch", "a"]):
        assert "queuety migrate" in await queuety.refusal(*command)
    assert await conn.fetchval("SELECT to_regnamespace($1)", new_schema) is None
    assert (await queuety.json("migrate"))["schema"] == new_schema
    assert await queuety.json("job", "list") == []


async def test_migrate_stores_what_an_app_declares(queuety, new_schema, write_module):
    assert "1 handler and 1 schedule" in (await queuety("migrate", f"{write_module(APP)}:app")).out
    await queuety("job", "dispatch", "report")
    assert (await queuety.json("group", "list"))[0]["budget"] == 12
    assert "0 3 * * * (Europe/Warsaw)" in (await queuety("schedule", "list")).row("nightly")
    await queuety("schedule", "remove", "nightly")
    assert "'nightly'" in await queuety.refusal("schedule", "remove", "nightly")


async def test_a_flag_wins_over_the_app_and_the_app_over_a_variable(
    offline, env, write_module, monkeypatch, tmp_path
):
    nowhere = f"postgresql:///none?host={tmp_path}"
    source = "from queuety_async import Queuety\napp = Queuety({!r}, schema={!r})"
    monkeypatch.setenv("QUEUETY_DSN", nowhere)
    monkeypatch.setenv("QUEUETY_SCHEMA", "absent")
    monkeypatch.setenv("QUEUETY_APP", write_module(source.format(env.dsn, env.schema)))
    await offline("job", "list")
    assert "'other'" in await offline.refusal("job", "list", "--schema", "other")
    assert "Can't connect" in await offline.refusal("job", "list", "--dsn", nowhere)


async def test_an_app_that_cannot_be_loaded_gets_one_line(offline, write_module):
    good = write_module("from queuety_async import Queuety\nqueue = Queuety()\nnumber = 1")
    needy, broken = write_module("\nimport not_installed"), write_module("def f(:")
    for path, cause in [
        ("absent.tasks:app", "There is no module 'absent.tasks'"),
        (f"{good}:app", f"Did you mean {good}:queue?"),
        (f"./{good}.py:number", "not a Queuety"),
        (needy, f"{needy}.py:2: ModuleNotFoundError: No module named 'not_installed'"),
        (broken, "line 1"),
        (":app", "MODULE:NAME"),
    ]:
        assert cause in await offline.refusal("migrate", path)


async def test_a_refusal_by_postgresql_gets_one_line(queuety, env):
    read_only = f"{env.dsn}{'&' if '?' in env.dsn else '?'}default_transaction_read_only=on"
    await queuety("queue", "list", "--dsn", read_only)
    assert "read-only" in await queuety.refusal("queue", "pause", "a", "--dsn", read_only)


@pytest.mark.slow
async def test_the_development_database_keeps_its_data(offline, monkeypatch):
    monkeypatch.setenv("QUEUETY_DB_DIR", directory := tempfile.mkdtemp(dir="/tmp"))
    try:
        [dsn] = (await offline("db", "start")).out.splitlines()
        await offline("migrate", "--dsn", dsn)
        assert directory in (await offline("db", "stop")).out
        with pytest.raises(OSError, match="No such file"):
            await asyncpg.connect(dsn)
        assert (await offline.json("db", "start"))["dsn"] == dsn
        await offline("job", "list", "--dsn", dsn)
    finally:
        await offline("db", "stop")
        shutil.rmtree(directory)


async def test_a_schedule_is_set_paused_and_resumed(queuety, app, env):
    @app.job
    async def digest(tenant: str) -> str:
        return tenant

    await app.worker().flush()
    await queuety("schedule", "set", "digest:acme", "digest", '{"tenant": "acme"}', "--every", "60m")
    await queuety("schedule", "pause", "digest:acme")
    assert "paused" in (await queuety("schedule", "list", "--prefix", "digest:")).row("digest:acme")
    await queuety("schedule", "resume", "digest:acme")
    await env.advance(3600)
    await app.worker().flush()
    assert [await app.jobs.get(job.id).result() for job in await app.jobs.list()] == ["acme"]
    assert "either every= or cron=" in await queuety.refusal(
        "schedule", "set", "a", "digest", '{"tenant": "a"}'
    )
    assert "'nobody'" in await queuety.refusal("schedule", "set", "a", "nobody", "--every", "1h")
