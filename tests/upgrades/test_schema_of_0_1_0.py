"""The upgrade keeps what users have built on 0.1.0's schema, and ends in the schema of a fresh install."""

import re
import secrets
import subprocess
from contextlib import asynccontextmanager

import asyncpg
import pytest

from queuety_async import Queuety, SchemaMismatch, current
from queuety_async.localdb.binaries import find_binaries
from queuety_async.store.sql_source import read_source
from queuety_async.testing.environment import drop_schema
from tests.support.waiting import eventually

VIEWS = [
    "budget_usage",
    "handler_stats",
    "job_status",
    "machine_status",
    "queue_status",
    "waiting_jobs",
    "worker_status",
    "workflow_events",
    "workflow_status",
]
A_MILLION_JOBS = """
INSERT INTO finished_jobs (
    id, created_at, finished_at, cost_units, rate_units, timeout, max_attempts, attempts, priority, status,
    handler, queue, payload, result, run_id, epoch)
SELECT n, now(), now(), 1, 1, 300, 3, 1, 2, 'completed', 'greet', 'default', '{}', 'null',
    CASE WHEN n % 2 = 0 THEN n / 10 + 1 END, CASE WHEN n % 2 = 0 THEN 1 END
FROM generate_series(1, 1000000) AS n;
SELECT setval('job_ids', 1000000);
ANALYZE finished_jobs;
"""


def greeter(dsn, schema, **options):
    app = Queuety(dsn, schema=schema, group_cost_budgets={"greeters": 2}, **options)

    @app.job(concurrency_group="greeters")
    async def greet(name: str) -> str:
        return f"Hello, {name}"

    @app.step
    async def spend(state):
        await current().charge(3)
        await current().emit("spent")

    return app, greet, app.workflow("spending").max_tree_spend(5).then(spend)


async def upgrade(dsn, schema):
    async with greeter(dsn, schema)[0]:
        pass


@pytest.fixture
def role(admin, queuety_dsn):
    """Makes a role with no rights, and gives its name and a DSN that logs in as it."""

    @asynccontextmanager
    async def role():
        name, password = f"Role {secrets.token_hex(4)}", secrets.token_hex(8)
        await admin.execute(f"""CREATE ROLE "{name}" LOGIN PASSWORD '{password}'""")
        try:
            yield f'"{name}"', re.sub(r"//[^@/]*@", f"//{name.replace(' ', '%20')}:{password}@", queuety_dsn)
        finally:
            await admin.execute(f'RESET ROLE; DROP OWNED BY "{name}" CASCADE; DROP ROLE "{name}"')

    return role


async def test_an_upgraded_schema_equals_a_fresh_one(queuety_dsn, schema_of_0_1_0):
    def dump(schema):
        command = [find_binaries() / "pg_dump", "--schema-only", f"--schema={schema}", queuety_dsn]
        text = subprocess.check_output(command, text=True).replace(schema, "SCHEMA")
        # Some versions wrap a dump in commands with a random key.
        return [line for line in text.splitlines() if not line.startswith("\\")]

    fresh = f"upgraded_{secrets.token_hex(4)}"
    try:
        for schema in (schema_of_0_1_0, fresh):
            await upgrade(queuety_dsn, schema)
        assert dump(schema_of_0_1_0) == dump(fresh)
    finally:
        await drop_schema(queuety_dsn, fresh)


async def test_users_views_triggers_functions_and_grants_survive(queuety_dsn, schema_of_0_1_0, admin, role):
    schema = schema_of_0_1_0
    async with role() as (reporting, _):
        for view in VIEWS:
            await admin.execute(f"CREATE VIEW our_{view} AS SELECT * FROM {view}")
        await admin.execute(f"""
            CREATE TABLE users (name text PRIMARY KEY);
            CREATE FUNCTION welcome() RETURNS trigger LANGUAGE plpgsql AS $$
                BEGIN PERFORM {schema}.dispatch('greet', to_jsonb(NEW)); RETURN NEW; END $$;
            CREATE TRIGGER welcome AFTER INSERT ON users FOR EACH ROW EXECUTE FUNCTION welcome();
            GRANT USAGE ON SCHEMA {schema} TO {reporting};
            GRANT SELECT ON {", ".join(view for view in VIEWS if view != "job_status")} TO {reporting};
            GRANT SELECT (id, status) ON job_status TO {reporting};
        """)
        app, *_ = greeter(queuety_dsn, schema)
        async with app:
            await admin.execute("INSERT INTO users VALUES ('Ana')")
            for view in VIEWS:
                await admin.fetch(f"SELECT * FROM our_{view}")
            await admin.execute(f"SET ROLE {reporting}")
            assert await admin.fetchval("SELECT status FROM job_status") == "pending"
            assert await admin.fetchval("SELECT reason FROM waiting_jobs") == "no_worker"
            for view in set(VIEWS) - {"job_status"}:
                await admin.fetch(f"SELECT * FROM {view}")
            for private in (
                "SELECT payload FROM job_status",
                "SELECT FROM jobs",
                "SELECT FROM function_sets",
            ):
                with pytest.raises(asyncpg.InsufficientPrivilegeError):
                    await admin.fetch(private)
            await admin.execute("RESET ROLE")
            await app.worker().flush()
        assert await admin.fetchval("SELECT result::text FROM our_job_status") == '"Hello, Ana"'


async def test_a_view_on_0_1_0s_internals_is_named_and_not_dropped(queuety_dsn, schema_of_0_1_0, admin):
    await admin.execute("CREATE VIEW our_runs AS SELECT id FROM run_status")
    with pytest.raises(SchemaMismatch, match=r"our_runs depends on .*run_status"):
        await upgrade(queuety_dsn, schema_of_0_1_0)
    assert await admin.fetch("SELECT * FROM our_runs") == []


async def test_a_narrow_role_goes_on_working(queuety_dsn, schema_of_0_1_0, admin, role):
    schema = schema_of_0_1_0
    async with role() as (worker, dsn), role() as (stranger, _):
        await admin.execute(f"""
            GRANT USAGE ON SCHEMA {schema} TO {worker}, {stranger};
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {worker};
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {worker};
            REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC;
            GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} TO {worker};
        """)
        with pytest.raises(SchemaMismatch, match=r"at version 1.*queuety migrate"):
            await greeter(dsn, schema, migrate=False)[0].__aenter__()
        with pytest.raises(SchemaMismatch, match=r"This role can't.*as the schema's owner"):
            await upgrade(dsn, schema)
        await upgrade(queuety_dsn, schema)

        for migrate in (True, False):
            app, greet, spending = greeter(dsn, schema, migrate=migrate)
            async with app:
                job, run = await greet.dispatch("Ana"), await spending.dispatch({})
                await app.worker().flush()
                assert await job.result(timeout=0) == "Hello, Ana"
                assert (await run.status()).budget.tree_spend == 3
        open_to_a_stranger = await admin.fetch(
            "SELECT proname FROM pg_proc WHERE pronamespace = $1::text::regnamespace "
            "AND has_function_privilege($2::text::regrole, oid, 'EXECUTE')",
            schema,
            stranger,
        )
        assert open_to_a_stranger == []


async def test_a_role_that_could_only_dispatch_from_sql_still_can(queuety_dsn, schema_of_0_1_0, admin, role):
    schema = schema_of_0_1_0
    async with role() as (trigger, _):
        await admin.execute(f"""
            GRANT USAGE ON SCHEMA {schema} TO {trigger};
            GRANT SELECT ON handlers TO {trigger};
            GRANT SELECT, INSERT ON jobs TO {trigger};
            GRANT USAGE ON job_ids TO {trigger};
        """)
        await upgrade(queuety_dsn, schema)
        await admin.execute(f"SET ROLE {trigger}")
        assert await admin.fetchval("""SELECT dispatch('greet', '{"name": "Ana"}')""")


async def test_what_an_administrator_upgrades_stays_its_owners(queuety_dsn, schema, admin, role, start_0_1_0):
    async with role() as (owner, dsn):
        await admin.execute(f"CREATE SCHEMA {schema} AUTHORIZATION {owner}")
        install = await start_0_1_0("-m", "queuety_async", "migrate", "--schema", schema, QUEUETY_DSN=dsn)
        assert await install.wait() == 0
        await upgrade(queuety_dsn, schema)
        owners = await admin.fetch(
            "SELECT relowner::regrole::text FROM pg_class WHERE relnamespace = $1::text::regnamespace UNION "
            "SELECT proowner::regrole::text FROM pg_proc WHERE pronamespace = $1::text::regnamespace",
            schema,
        )
        assert [name for (name,) in owners] == [owner]


@pytest.mark.slow
async def test_a_million_finished_jobs_are_not_rewritten_and_are_read_at_most_once(
    queuety_dsn, schema_of_0_1_0, admin
):
    async def footprint():
        await admin.execute("SELECT pg_stat_clear_snapshot()")
        return await admin.fetchrow(
            "SELECT pg_relation_filenode(relid) AS file, seq_tup_read + idx_tup_fetch AS rows_read "
            "FROM pg_stat_user_tables WHERE relid = 'finished_jobs'::regclass"
        )

    async def upgrade_is_counted():
        """A connection reports its statistics as it ends."""
        others = (
            "SELECT count(*) FROM pg_stat_activity WHERE strpos(query, $1) > 0 AND pid <> pg_backend_pid()"
        )
        return await admin.fetchval(others, schema_of_0_1_0) == 0

    await admin.execute(A_MILLION_JOBS)
    before = await footprint()
    await upgrade(queuety_dsn, schema_of_0_1_0)
    await eventually(upgrade_is_counted)
    after = await footprint()
    assert await admin.fetchval("SELECT version FROM schema_version") == read_source().version
    assert after["file"] == before["file"]
    # Building an index reads them once.
    assert after["rows_read"] - before["rows_read"] < 1_001_000
