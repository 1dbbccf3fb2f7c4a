"""`queuety schedule`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, period, table
from queuety_async.cli.typers import group
from queuety_async.schedules.schedule import ScheduleStatus

cli = group()


@connected(cli, "list")
async def list_schedules(app: Queuety) -> Report:
    """List the stored schedules."""
    schedules = await app.schedules.list()
    rows = (
        (each.name, each.target, _timing(each), each.overlap, each.next_at, each.last_at)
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


@connected(cli)
async def remove(app: Queuety, name: Annotated[str, typer.Argument(metavar="NAME")]) -> Report:
    """Remove one. An app that declares it brings it back."""
    await app.schedules.remove(name)
    return Report({"removed": name}, f"Removed the schedule {name!r}.")
