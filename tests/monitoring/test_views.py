import os
import re
import secrets
from pathlib import Path

import asyncpg
import pytest

from queuety_async import current
from queuety_async.store.sql_source import in_schema
from tests.dashboard.scene import busy

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "views.md"
VIEWS = [
    "job_status",
    "waiting_jobs",
    "queue_status",
    "budget_usage",
    "workflow_status",
    "workflow_events",
    "machine_status",
    "handler_stats",
    "worker_status",
    "spend_ledger",
    "account_status",
]
COLUMNS = """
SELECT attname, replace(format_type(atttypid, NULL), 'timestamp with time zone', 'timestamptz'),
    col_description(attrelid, attnum)
FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0 ORDER BY attnum
"""


def example(env, beginning):
    [sql] = re.findall(rf"```sql\n({re.escape(beginning)}.*?)```", PAGE.read_text(), re.DOTALL)
    return in_schema(sql, env.schema).replace("SCHEMA queuety", f"SCHEMA {env.schema}")


async def test_the_reference_page_is_the_comments_on_every_column(conn):
    """Run it with UPDATE_DOCS=1 to write the page's tables afresh."""
    sections, described = [], {}
    for view in VIEWS:
        about = await conn.fetchval("SELECT obj_description($1::text::regclass)", view)
        columns = described[view] = [tuple(row) for row in await conn.fetch(COLUMNS, view)]
        assert about and all(comment for *_, comment in columns), (view, columns)
        lines = [f"### `{view}`", "", about, ""]
        if view == "machine_status":
            lacking = {c[0] for c in described["workflow_status"]} - {c[0] for c in columns}
            lines += [f"It lacks {', '.join(f'`{name}`' for name in sorted(lacking))}.", ""]
            columns = [column for column in columns if column not in described["workflow_status"]]
        lines += ["| Column | Type | Meaning |", "|---|---|---|"]
        lines += [f"| `{name}` | {kind} | {comment} |" for name, kind, comment in columns]
        sections.append("\n".join(lines) + "\n")
    page = PAGE.read_text().partition("### ")[0] + "\n".join(sections)
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page


async def test_a_role_that_can_only_read_the_views_can_use_them_all(app, env, conn):
    await conn.execute("INSERT INTO handler_minutes VALUES (now(), 'earlier', 1, 0, 1, 1, 1)")
    role = f"reporting_{secrets.token_hex(4)}"
    await app.accounts.credit("acme", 1)
    async with busy(app):
        await conn.execute("BEGIN")
        await conn.execute(example(env, "CREATE ROLE").replace("reporting", role))
        await conn.execute(f"SET LOCAL ROLE {role}")
        for view in VIEWS:
            assert await conn.fetch(f"SELECT * FROM {view}"), view
        for forbidden in (
            "SELECT FROM jobs",
            "DELETE FROM handler_stats",
            "SELECT dispatch('export_report')",
        ):
            await conn.execute("SAVEPOINT attempt")
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await conn.execute(forbidden)
            await conn.execute("ROLLBACK TO attempt")
        await conn.execute("ROLLBACK")


async def test_an_invoice_counts_runs_children_jobs_and_forks_once(app, env, conn):
    @app.job
    async def later():
        await current().charge(1, labels={"model": "small"})

    @app.step
    async def ask(state):
        await current().charge(10, labels={"model": "large"})
        await later.dispatch()

    parent = app.workflow("parent").then(ask).run_workflow(app.workflow("child").then(ask))
    runs = [await parent.account(account).dispatch({}) for account in ("acme", "globex")]
    await app.worker().flush()
    await runs[0].fork(at=1)
    await app.worker().flush()
    await app.workflows.purge()
    rows = await conn.fetch(example(env, "SELECT account"))
    assert {(row["account"], row["model"]): row["spend"] for row in rows} == {
        ("acme", "large"): 30,
        ("acme", "small"): 3,
        ("globex", "large"): 20,
        ("globex", "small"): 2,
    }


async def test_the_example_of_a_dispatch_from_sql_runs_its_job(app, env, conn):
    @app.job
    async def summarize(doc_id: int):
        return doc_id + 1

    await app.worker().flush()
    job = app.jobs.get(await conn.fetchval(example(env, "SELECT queuety.dispatch")))
    await app.worker().flush()
    assert await job.result(timeout=10) == 43


@pytest.fixture
async def backlog(conn):
    shared = (
        "cost_units, rate_units, timeout, max_attempts, attempts, priority, handler, queue, payload, run_id"
    )
    rows = (
        "1, 1, 1, 1, 1, 2, 'h', 'q', '{}', CASE WHEN n % 2 = 0 THEN n END FROM generate_series(1, 5000) AS n"
    )
    await conn.execute(f"""
        INSERT INTO jobs (id, status, {shared}) SELECT 5000 + n, 'pending', {rows};
        INSERT INTO finished_jobs (id, created_at, finished_at, status, {shared})
        SELECT n, now(), now(), CASE WHEN n % 500 = 0 THEN 'buried' ELSE 'completed' END, {rows};
        ANALYZE jobs, finished_jobs""")


@pytest.mark.parametrize(
    ("condition", "indexes"),
    [
        ("status = 'buried'", {"finished_jobs_unsuccessful"}),
        ("workflow_id = 7", {"finished_jobs_of_run", "jobs_of_run"}),
        ("id = 7", {"finished_jobs_pkey", "jobs_pkey"}),
        ("true", {"finished_jobs_pkey", "jobs_pkey"}),
    ],
)
async def test_a_list_of_jobs_reads_only_the_indexes_that_hold_them(conn, backlog, condition, indexes):
    query = f"SELECT id, name, status FROM job_status WHERE {condition} ORDER BY id DESC LIMIT 50"
    plan = "\n".join(line for (line,) in await conn.fetch(f"EXPLAIN {query}"))
    assert "Seq Scan" not in plan
    assert set(re.findall(r"(?:using|Index Scan on) (\w+)", plan)) == indexes, plan


async def test_a_repeated_list_of_jobs_keeps_a_plan_for_its_own_values(open_app, backlog):
    """A generic plan doesn't know the status, so it can't use a partial index."""
    app = await open_app(pool_size=1)
    for status in ["pending"] * 6 + ["buried"] * 6:
        await app.jobs.list(status=status, limit=1)
    [(custom, generic)] = await app.db.fetch(
        "SELECT custom_plans, generic_plans FROM pg_prepared_statements WHERE statement LIKE $1",
        "%job_status%",
    )
    assert (custom, generic) == (12, 0)


VOLATILE_CALLS = r"""
SELECT DISTINCT relname, proname FROM pg_rewrite JOIN pg_class ON pg_class.oid = ev_class,
    regexp_matches(ev_action::text, ':funcid (\d+)', 'g') AS called
    JOIN pg_proc ON pg_proc.oid = called[1]::oid
WHERE relnamespace = current_schema()::regnamespace AND provolatile = 'v'
"""


async def test_no_view_calls_a_volatile_function(conn):
    """PostgreSQL can't merge such a view into a query, so a page of it would read all its rows."""
    await conn.execute("CREATE VIEW known_culprit AS SELECT random()")
    assert [tuple(row) for row in await conn.fetch(VOLATILE_CALLS)] == [("known_culprit", "random")]


@pytest.mark.parametrize("view", ["workflow_status", "machine_status"])
async def test_a_page_of_runs_reads_only_the_newest(app, conn, view):
    await app.workflows.dispatch_many([app.workflow("nap").delay(60).bind()] * 1000)
    await app.machines.dispatch_many(
        [app.machine("door").state("shut").on("open", "open").state("open").bind()] * 1000
    )
    await conn.execute("ANALYZE runs, definitions")
    query = f"SELECT * FROM {view} ORDER BY id DESC LIMIT 5"
    plan = "\n".join(line for (line,) in await conn.fetch(f"EXPLAIN {query}"))
    assert "Index Scan Backward using runs_pkey" in plan, plan
    assert "Sort" not in plan, plan
