"""`queuety schedule`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, period, reported, table
from queuety_async.cli.typers import group
from queuety_async.monitoring.schedules import find_schedules
from queuety_async.operations import schedules as operations
from queuety_async.schedules.schedule import Overlap, ScheduleStatus
from queuety_async.values.units import parse_duration

cli = group()

Name = Annotated[str, typer.Argument(metavar="NAME")]


@connected(cli, "list")
async def list_schedules(
    app: Queuety,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only names that start with this.")
    ] = None,
    search: inputs.Search = None,
) -> Report:
    """List the stored schedules."""
    schedules = [each for each in await find_schedules(app.db, search) if each.name.startswith(prefix or "")]
    rows = (
        (
            each.name,
            each.target,
            _timing(each),
            each.overlap,
            "paused" if each.is_paused else each.next_at,
            each.last_at,
        )
        for each in schedules
    )
    return Report(
        schedules,
        table(
            ("Name", "Starts", "When", "Overlap", "Next", "Last"),
            rows,
            "No schedules.",
            spare=("Overlap", "Last"),
        ),
    )


def _timing(schedule: ScheduleStatus) -> str:
    return f"every {period(schedule.every)}" if schedule.every else f"{schedule.cron} ({schedule.timezone})"


@connected(cli, "set")
async def set_schedule(
    app: Queuety,
    name: Name,
    handler: Annotated[
        str, typer.Argument(metavar="HANDLER", help="A job handler that some app has stored.")
    ],
    payload: inputs.Payload = None,
    every: Annotated[str | None, typer.Option(metavar="TIME", help="An interval, such as 30m.")] = None,
    cron: Annotated[str | None, typer.Option(metavar="FIELDS", help="Such as '0 8 * * *'.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="The time zone of --cron.")] = "UTC",
    overlap: Annotated[
        Overlap, typer.Option(case_sensitive=False, help="What a tick does while the last job is unfinished.")
    ] = "allow",
) -> Report:
    """Store a schedule that any worker fires."""
    call = await app.jobs.call_by_name(handler, inputs.read_payload(payload))
    seconds = None if every is None else parse_duration(every, "--every")
    await app.schedules.set(name, call, every=seconds, cron=cron, timezone=timezone, overlap=overlap)
    schedule = await app.schedules.status(name)
    note = " It is paused." if schedule.is_paused else ""
    return Report(schedule, f"The schedule {name!r} starts {handler!r}: {_timing(schedule)}.{note}")


@connected(cli)
async def pause(app: Queuety, name: Name) -> Report:
    """Fire none of its ticks until it is resumed."""
    return reported(await operations.pause(app, name))


@connected(cli)
async def resume(app: Queuety, name: Name) -> Report:
    """Fire it again, from its next tick on."""
    return reported(await operations.resume(app, name))


@connected(cli)
async def remove(app: Queuety, name: Name) -> Report:
    """Remove one. An app that declares it brings it back."""
    return reported(await operations.remove(app, name))
