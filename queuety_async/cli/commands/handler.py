"""`queuety handler`."""

from typing import Annotated

import msgspec
import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, counted, duration, period, table
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.limits.scopes import rate_change, write_limits
from queuety_async.monitoring import Monitor

cli = group()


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
    handler = next((each for each in await Monitor(app).handlers() if each.name == name), None)
    if handler is None:
        raise Mistake(f"No handler named {name!r} is stored. See `queuety handler list`.")
    if handler.workers:  # they would go on running it, past its rate
        raise Mistake(
            f"The handler {name!r} is in use by {counted(handler.workers, 'live worker')}. Stop them first."
        )
    await write_limits(app.db.session, app.db, [rate_change("handler", name, None)])
    await app.db.fetch("DELETE FROM queuety.handlers WHERE name = $1", name)
    await app.db.fetch("DELETE FROM queuety.handler_versions WHERE name = $1", name)
    return Report({"removed": name}, f"Removed the handler {name!r}.")
