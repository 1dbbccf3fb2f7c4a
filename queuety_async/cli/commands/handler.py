"""`queuety handler`."""

from typing import Annotated

import msgspec
import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, counted, duration, period, table
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.limits.scopes import rate_change, write_limits
from queuety_async.monitoring import Monitor
from queuety_async.monitoring.readings import StoredHandler

cli = group()

FORGET_VERSIONS = """
SELECT name, published_at, seen_at FROM queuety.forget_versions_without_workers($1)
ORDER BY name, published_at
"""


@connected(cli, "list")
async def list_handlers(app: Queuety) -> Report:
    """List the stored handlers, with their attempts in the last hour."""
    monitor = Monitor(app)
    stats = {each.name: each for each in await monitor.stats()}
    rates = {each.name: each for each in await monitor.budgets("handler") if each.rate}
    data, rows = [], []
    for handler in await monitor.handlers():
        recent, rate = stats.get(handler.name), rates.get(handler.name)
        data.append(msgspec.structs.asdict(handler) | {"last_hour": recent, "usage": rate})
        rows.append(
            (
                handler.name,
                "step" if handler.is_step else "job",
                *(handler.options.get(option) for option in ("queue", "concurrency_group", "cost_units")),
                rate and f"{rate.rate} per {period(rate.rate_per)}",
                handler.workers,
                recent and recent.completed,
                recent and recent.failed,
                recent and duration(recent.mean_seconds),
            )
        )
    headers = "Name", "Kind", "Queue", "Group", "Units", "Rate", "Workers", "Completed", "Failed", "Mean"
    return Report(
        data,
        table(
            headers,
            rows,
            "No handlers. `queuety migrate MODULE:app` stores an app's.",
            spare=("Kind", "Mean", "Units", "Rate"),
        ),
    )


@connected(cli)
async def remove(app: Queuety, name: Annotated[str, typer.Argument(metavar="NAME")]) -> Report:
    """Remove one that no live worker has, and its rate. Its jobs stay."""
    handler = await _stored_handler(app, name)
    if handler.workers:  # they would go on running it, past its rate
        raise Mistake(
            f"The handler {name!r} is in use by {counted(handler.workers, 'live worker')}. Stop them first."
        )
    await write_limits(app.db.session, app.db, [rate_change("handler", name, None)])
    await app.db.fetch("DELETE FROM queuety.handlers WHERE name = $1", name)
    await app.db.fetch("DELETE FROM queuety.handler_versions WHERE name = $1", name)
    return Report({"removed": name}, f"Removed the handler {name!r}.")


@connected(cli, "forget-versions")
async def forget_versions(
    app: Queuety,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="By default, every handler.")] = None,
    yes: inputs.Yes = False,
) -> Report:
    """Stop waiting for the versions that no live worker has, as after a rollback.

    Work that waited for one then runs without its new fields, or fails if it fits no other version.
    """
    if name is not None and not (await _stored_handler(app, name)).workers:
        raise Mistake(f"No live worker has the handler {name!r}. Start one with the version to keep.")
    if not yes:
        ending = ", and drop the fields or fail the work that only they can read"
        await inputs.confirm("forget", "versions of handlers that no live worker has", {"name": name}, ending)
    versions = await app.db.fetch(FORGET_VERSIONS, name)
    return Report(
        {"forgotten": [dict(each) for each in versions]},
        table(
            ("Forgot a version of", "First published", "Last in use"),
            (tuple(each) for each in versions),
            "There was no version to forget. One that a live worker has is kept.",
        ),
    )


async def _stored_handler(app: Queuety, name: str) -> StoredHandler:
    for handler in await Monitor(app).handlers():
        if handler.name == name:
            return handler
    raise Mistake(f"No handler named {name!r} is stored. See `queuety handler list`.")
