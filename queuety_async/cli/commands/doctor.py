"""`queuety doctor`."""

import asyncio
import shlex
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec
import typer
from rich.table import Table

from queuety_async.app import Queuety
from queuety_async.cli.connected import Json, exit_quickly, operator_app
from queuety_async.cli.display.output import Report, cell, duration, status
from queuety_async.cli.target import AppOption, Dsn, Schema
from queuety_async.cli.typers import commands
from queuety_async.errors import QueuetyError
from queuety_async.monitoring import Monitor
from queuety_async.store.address import DRIVER_ERRORS, close
from queuety_async.store.database import Session
from queuety_async.store.listener import passes_notifications
from queuety_async.store.schema import READ_VERSION, prepare_schema
from queuety_async.values.units import parse_duration

OLDEST_SERVER = 14
MOST_FINDINGS = 10
NOT_DUE = ("scheduled", "backoff", "after", "debounce", "more")

SERVER = "SELECT current_setting('server_version_num')::integer / 10000, pg_is_in_recovery()"
# Only a transaction with a snapshot or an id holds back vacuum.
# Its query is left out: it may be secret.
OLD_TRANSACTIONS = """
SELECT * FROM (
    SELECT format('Process %s (%s, %s)', pid, concat_ws(' in ', usename, nullif(application_name, '')),
            state),
        extract(epoch FROM clock_timestamp() - xact_start)::double precision AS age,
        format('SELECT pg_terminate_backend(%s)', pid)
    FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
        AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
    UNION ALL
    SELECT format('The prepared transaction %L', gid), extract(epoch FROM clock_timestamp() - prepared),
        format('ROLLBACK PREPARED %L', gid)
    FROM pg_prepared_xacts WHERE database = current_database()
) AS open WHERE age > $1 ORDER BY age DESC
"""
OVERDUE_SCHEDULES = """
SELECT name, call IS NULL AS is_declared, date_part('epoch', queuety.now() - next_at) AS lateness
FROM queuety.schedules WHERE NOT is_paused AND next_at < queuety.now() - interval '10 seconds'
ORDER BY next_at, name
"""
SEES_ALL = "SELECT pg_has_role('pg_read_all_stats', 'USAGE')"

cli = commands()


class Finding(msgspec.Struct, frozen=True):
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str


@cli.command()
def doctor(
    transaction_age: Annotated[
        str, typer.Option(metavar="TIME", help="A transaction is old after this.")
    ] = "5m",
    as_json: Json = False,
    path: AppOption = None,
    dsn: Dsn = None,
    schema: Schema = None,
) -> int:
    """Check the connection, the schema, wake-ups, old transactions, the workers, jobs and schedules.

    It exits 1 if it finds a problem. A warning alone leaves it at 0.
    """
    age = parse_duration(transaction_age, "--transaction-age", allow_zero=True)
    exit_quickly()
    findings = asyncio.run(_examine(operator_app(path, dsn, schema), age))
    shown = Table.grid(padding=(0, 2))
    shown.add_column(no_wrap=True)
    shown.add_column(style="bold", no_wrap=True)
    shown.add_column(overflow="fold")
    for finding in findings:
        shown.add_row(status(finding.status), cell(finding.check), cell(finding.detail))
    Report(findings, shown).show(as_json=as_json)
    return int(any(finding.status == "problem" for finding in findings))


async def _examine(app: Queuety, age: float) -> list[Finding]:
    try:
        await app.db.open(
            lambda _: asyncio.sleep(0)
        )  # not `async with app`: the schema is a check of its own
    except QueuetyError as error:
        return [Finding("connection", "problem", str(error))]
    try:
        session = app.db.session
        findings = await _findings("connection", _connection(session))
        findings += (schema := await _findings("schema", _schema(session)))
        findings += await _findings("wake-ups", _wake_ups(session))
        findings += await _findings("transactions", _transactions(session, age))
        if schema[0].status == "ok":
            findings += await _findings("workers", _workers(Monitor(app)))
            findings += await _findings("jobs", _jobs(Monitor(app)))
            findings += await _findings("schedules", _schedules(session))
        return findings
    finally:
        await app.db.close()


Check = AsyncIterator[tuple[Literal["ok", "warning", "problem"], str]]


async def _findings(name: str, check: Check) -> list[Finding]:
    try:
        found = [Finding(name, *finding) async for finding in check]
    except (QueuetyError, *DRIVER_ERRORS) as error:
        return [Finding(name, "problem", str(error))]
    if rest := found[MOST_FINDINGS:]:
        found[MOST_FINDINGS:] = [Finding(name, rest[0].status, f"And {len(rest)} more.")]
    return found


async def _connection(session: Session) -> Check:
    [(version, is_standby)] = await session.fetch(SERVER)
    server = f"PostgreSQL {version} at {session.address.host}"
    if version < OLDEST_SERVER:
        yield "problem", f"{server} is too old. Queuety needs {OLDEST_SERVER} or later."
    elif is_standby:
        yield "problem", f"{server} is a standby, which takes no writes. Use the primary."
    else:
        yield "ok", f"{server}{', through a pooler' if session.address.is_pooled else ''}."


async def _schema(session: Session) -> Check:
    async with session.borrow() as connection:
        await prepare_schema(connection, migrate=False)
    [(version, _)] = await session.fetch(READ_VERSION)
    yield "ok", f"The schema {session.address.schema!r} is at version {version}."


async def _wake_ups(session: Session) -> Check:
    address = session.direct_address
    if address is not session.address:
        await address.probe()
    connection = await address.connect()
    try:
        has_arrived = await passes_notifications(session, connection)
    finally:
        await close(connection)
    if has_arrived:
        yield "ok", "A wake-up arrived."
    elif address.is_pooled:
        yield (
            "warning",
            "The pooler passes no wake-ups, so jobs wait for a poll. Give the app a direct listen_dsn.",
        )
    else:
        yield (
            "warning",
            "A wake-up did not arrive, so jobs wait for a poll. listen_dsn must lead to the same database.",
        )


async def _transactions(session: Session, age: float) -> Check:
    old = await session.fetch(OLD_TRANSACTIONS, age)
    for who, seconds, cure in old:
        harm = "which holds back vacuum and so slows claims"
        yield "warning", f"{who} has been open for {duration(seconds)}, {harm}. To end it: {cure}"
    if not old:
        [(sees_all,)] = await session.fetch(SEES_ALL)
        yield (
            "ok",
            f"None is older than {duration(age)}{'' if sees_all else ', of those that this role may see'}.",
        )


async def _workers(monitor: Monitor) -> Check:
    workers = await monitor.workers()
    for worker in workers:
        for problem in worker.describe_problems():
            yield "problem", problem
    for worker in workers:
        for limitation in worker.describe_limitations():
            yield "warning", limitation
    if not any(worker.problems or worker.limitations for worker in workers):
        yield "ok", "No live worker reports a problem."


async def _jobs(monitor: Monitor) -> Check:
    workers = [worker for worker in await monitor.workers() if worker.status == "working"]
    is_fine = True
    for waiting in await monitor.waiting():
        if waiting.reason in NOT_DUE:
            continue
        # Not the reason `no_worker` alone, which a pause or a full budget would hide.
        is_served = any(
            waiting.name in worker.handlers and waiting.queue in (worker.queues or [waiting.queue])
            for worker in workers
        )
        if waiting.reason == "oversized":
            why = f"{waiting.detail}. Raise the limit, or cancel them"
        elif waiting.reason == "needs_other_code":
            why = f"no live worker has the code that they need. {waiting.detail.rstrip('.')}"
        elif is_served or waiting.is_permit:
            continue
        elif workers and not any(waiting.name in worker.handlers for worker in workers):
            why = (
                "no live worker has that handler. Start one that does, or cancel them. "
                "If you have renamed it, keep the old name with name="
            )
        else:
            why = "no live worker has that handler and serves that queue. Start one with `queuety work`"
        is_fine = False
        if waiting.is_permit:
            yield "problem", f"{waiting.jobs.of('permit')} can't be given: {waiting.detail}. Raise the limit."
            continue
        jobs = f"Jobs of {waiting.name!r} in the queue {waiting.queue!r}"
        yield "problem", f"{jobs} ({waiting.jobs}, such as job {waiting.job_id}) can't run: {why}."
    for each in await monitor.blocked_keys():
        is_fine = False
        held = (
            f"The buried job {each.job_id} holds the key {each.key!r}, with {each.behind.of('job')} behind it"
        )
        yield "problem", f"{held}. Retry or cancel it."
    if is_fine:
        yield "ok", f"No job that is due lacks a worker. Live workers: {len(workers)}."


async def _schedules(session: Session) -> Check:
    overdue = await session.fetch(OVERDUE_SCHEDULES)
    for name, is_declared, lateness in overdue:
        cure = "It fires only while a worker runs."
        if is_declared:
            cure = (
                "It fires only while a worker's app declares it. "
                f"If none is meant to, run `queuety schedule remove {shlex.quote(name)}`."
            )
        yield "warning", f"The schedule {name!r} is {duration(lateness)} overdue. {cure}"
    if not overdue:
        yield "ok", "None is overdue."
