"""`queuety job`."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.many import act_on_many
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import (
    Report,
    counted,
    fields,
    lines,
    page,
    progress,
    reported,
    status,
    table,
)
from queuety_async.cli.display.readings import blocked_key_table, lost_notice, waiting_table
from queuety_async.cli.display.streams import follow
from queuety_async.cli.inputs import Id, id_option
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.jobs.filters import JobFilters
from queuety_async.jobs.options import PERMIT_HANDLER, Priority
from queuety_async.jobs.status import JobState
from queuety_async.monitoring import Monitor
from queuety_async.operations import jobs as operations
from queuety_async.values.text import brief
from queuety_async.values.units import parse_duration

cli = group()

InQueue = Annotated[str | None, typer.Option("--queue", metavar="NAME", help="Only those in this queue.")]


def _own(metavar: str, about: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{about}, in place of the handler's.")


def _filters(
    state: Annotated[JobState | None, typer.Option("--status", case_sensitive=False)] = None,
    name: inputs.Named = None,
    queue: InQueue = None,
    group: Annotated[str | None, typer.Option(metavar="NAME", help="Only those in this group.")] = None,
    workflow: Annotated[int | None, id_option("--workflow", "Only those of this run.")] = None,
    ordered_by: Annotated[str | None, typer.Option(metavar="KEY", help="Only those with this key.")] = None,
    account: inputs.OfAccount = None,
    tags: inputs.Tags = None,
    before: inputs.Before = None,
) -> JobFilters:
    return JobFilters(
        status=state,
        name=name,
        queue=queue,
        group=group,
        workflow_id=workflow,
        ordered_by=ordered_by,
        account=account,
        tags=inputs.read_tags(tags),
        before=before,
    )


@connected(cli, "list", filters=_filters)
async def list_jobs(app: Queuety, filters: JobFilters, limit: inputs.Limit = 50) -> Report:
    """List jobs, newest first."""
    jobs = await app.jobs.list(limit=limit, **filters)
    rows = (
        (
            job.id,
            job.name,
            status(job.status),
            job.queue,
            job.concurrency_group or ", ".join(job.uses) or None,
            job.attempts,
            job.workflow_id,
            job.created_at,
            job.error,
        )
        for job in jobs
    )
    headers = "ID", "Name", "Status", "Queue", "Group", "Attempts", "Run", "Created", "Error"
    return page(jobs, limit, table(headers, rows, "No jobs.", spare=("Created", "Run", "Attempts", "Group")))


@connected(cli)
async def show(app: Queuety, job_id: Id) -> Report:
    """Show a job, with its payload, result and traceback."""
    job = await app.jobs.get(job_id).status()
    if job.name == PERMIT_HANDLER:
        raise Mistake(f"{job_id} is the id of a permit. See `queuety permit list`.")
    shown = {"status": status(job.status), "traceback": job.traceback and lines(job.traceback)}
    return Report(job, fields(msgspec.structs.asdict(job) | shown))


@connected(cli)
async def explain(app: Queuety, job_id: Id) -> Report:
    """Say why a job waits."""
    why = await app.jobs.get(job_id).explain()
    return Report(why, f"Job {job_id}: {why}")


@connected(cli)
async def waiting(app: Queuety, search: inputs.Search = None) -> Report:
    """Show the jobs and permits that wait and why, the largest backlog first."""
    monitor = Monitor(app)
    backlogs, lost = await monitor.waiting(search), await monitor.lost_jobs()
    return Report(backlogs, *lost_notice(len(lost)), waiting_table(backlogs, await monitor.now()))


@connected(cli)
async def blocked(app: Queuety, search: inputs.Search = None) -> Report:
    """Show the ordered_by keys that a buried job holds. Retry or cancel that job to free its key."""
    monitor = Monitor(app)
    keys = await monitor.blocked_keys(search)
    return Report(keys, blocked_key_table(keys, await monitor.now()))


@connected(cli)
async def stream(app: Queuety, job_id: Id, as_json: bool = False) -> Report:
    """Print what a job emits, until it ends."""
    job = app.jobs.get(job_id)
    if run_id := (await job.status()).workflow_id:
        raise Mistake(f"Job {job_id} is a part of run {run_id}, so it emits to the stream of that run.")
    await follow(job.stream(), as_json=as_json)


@connected(cli)
async def artifacts(app: Queuety, job_id: Id) -> Report:
    """Print a job's artifacts, as JSON."""
    return Report(await app.jobs.get(job_id).artifacts())


@connected(cli)
async def dispatch(
    app: Queuety,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A handler that some app has stored.")],
    payload: inputs.Payload = None,
    queue: Annotated[str | None, _own("NAME", "The queue")] = None,
    priority: Annotated[Priority | None, typer.Option(case_sensitive=False)] = None,
    group: Annotated[str | None, _own("NAME", "The concurrency group")] = None,
    concurrency_limit: Annotated[int | None, _own("N", "The group's limit")] = None,
    cost_units: Annotated[int | None, _own("N", "The cost")] = None,
    rate_units: Annotated[int | None, _own("N", "What it takes from a rate")] = None,
    max_attempts: Annotated[int | None, _own("N", "The attempts")] = None,
    timeout: Annotated[str | None, _own("TIME", "The timeout")] = None,
    delay: Annotated[str | None, typer.Option(metavar="TIME", help="Run it this much later.")] = None,
    run_at: Annotated[str | None, typer.Option(metavar="WHEN", help="Such as 2030-01-31T09:00Z.")] = None,
    after: Annotated[int | None, id_option("--after", "Run it once this job has completed.")] = None,
    unique: Annotated[
        str | None, typer.Option(metavar="KEY", help="While a job with this key is unfinished, return that.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for it, and show its result.")] = False,
) -> Report:
    """Dispatch a job by its handler's name."""
    given = {
        "queue": queue,
        "priority": priority,
        "concurrency_group": group,
        "concurrency_limit": concurrency_limit,
        "cost_units": cost_units,
        "rate_units": rate_units,
        "max_attempts": max_attempts,
        "timeout": None if timeout is None else parse_duration(timeout, "--timeout"),
        "delay": None if delay is None else parse_duration(delay, "--delay", allow_zero=True),
        "run_at": None if run_at is None else _moment(run_at),
        "after": after,
        "unique": unique,
    }
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    job = await app.jobs.dispatch(name, inputs.read_payload(payload), **options)
    if not wait:
        return Report({"id": job.id}, f"Dispatched job {job.id}.")
    with progress("Waiting for job") as show_id:
        show_id(job.id)
        done = {"id": job.id, "result": await job.result()}
    return Report(done, fields(done))


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise Mistake(f"--run-at must be a time such as 2030-01-31T09:00Z, not {brief(text)}.") from None
    if moment.tzinfo is None:
        raise Mistake(
            f"--run-at is {brief(text)}, which has no time zone. Add Z, or an offset such as +02:00."
        )
    return moment


@connected(cli, filters=_filters)
async def retry(
    app: Queuety,
    filters: JobFilters,
    job_id: inputs.OptionalId = None,
    is_all: Annotated[
        bool, typer.Option("--all", "--buried", help="All that match the filters, in place of one.")
    ] = False,
) -> Report:
    """Run a buried or cancelled job again, or all the buried ones that match."""
    inputs.check_one_or_all(job_id, is_all, filters)
    if job_id is not None:
        return reported(await operations.retry(app, job_id))
    return await act_on_many(app, "jobs", "retry", filters)


@connected(cli, filters=_filters)
async def cancel(
    app: Queuety,
    filters: JobFilters,
    job_id: inputs.OptionalId = None,
    is_all: inputs.All = False,
    yes: inputs.Yes = False,
) -> Report:
    """Cancel a job, even while it runs, or all that match."""
    inputs.check_one_or_all(job_id, is_all, filters)
    if job_id is not None:
        return reported(await operations.cancel(app, job_id))
    return await act_on_many(app, "jobs", "cancel", filters, yes=yes)


@connected(cli, filters=_filters)
async def purge(
    app: Queuety, filters: JobFilters, older_than: inputs.OlderThan = "0", yes: inputs.Yes = False
) -> Report:
    """Delete finished jobs of one status, by default completed."""
    age = await inputs.confirm_deletion("job", older_than, yes, filters)
    with progress("Deleted") as count_to:
        count = await app.jobs.purge(older_than=age, on_progress=count_to, **filters)
    return Report({"deleted": count}, f"Deleted {counted(count, 'job')}.")
