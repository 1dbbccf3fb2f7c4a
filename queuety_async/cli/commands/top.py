"""`queuety top`."""

import asyncio
import sys
from bisect import bisect
from datetime import datetime
from typing import Annotated

import msgspec
import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display import readings
from queuety_async.cli.display.output import Report, cell, console
from queuety_async.cli.typers import commands
from queuety_async.errors import DatabaseUnavailable
from queuety_async.monitoring import BudgetUsage, HandlerStats, Monitor, QueueStatus, Waiting, WorkerStatus
from queuety_async.values.units import parse_duration

RECENT_MINUTES = 5
cli = commands()


class Overview(msgspec.Struct):
    now: datetime
    queues: list[QueueStatus]
    budgets: list[BudgetUsage]
    waiting: list[Waiting]
    workers: list[WorkerStatus]
    recent: list[HandlerStats]
    lost_jobs: int


@connected(cli)
async def top(
    app: Queuety,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between looks.")] = "1s",
    once: Annotated[bool, typer.Option("--once", help="Print once, as in a pipe or with --json.")] = False,
    as_json: bool = False,
) -> Report:
    """Watch queues, budgets, waiting work and workers, until Ctrl-C."""
    pause, monitor = parse_duration(interval, "--interval"), Monitor(app)
    overview = await _look(monitor)
    if once or as_json or not sys.stdout.isatty():
        return Report(overview, *_parts(app, overview, sys.maxsize))
    with Live(console=console(), screen=True, auto_refresh=False) as live:
        trouble: list[Text] = []
        while True:
            live.update(_fitted(live.console, app, overview, trouble), refresh=True)
            await asyncio.sleep(pause)
            try:
                overview, trouble = await _look(monitor), []
            except DatabaseUnavailable as error:
                trouble = [Text.assemble(cell(f"These figures are old. {error}"), style="red")]


def _fitted(screen: Console, app: Queuety, seen: Overview, trouble: list[Text]) -> Group:
    """With as many rows in each table as the screen has room for."""

    def shown(rows: int) -> Group:
        return Group(*trouble, *_parts(app, seen, rows))

    rows = bisect(
        range(1, screen.height), screen.height, key=lambda rows: len(screen.render_lines(shown(rows)))
    )
    return shown(max(1, rows))


async def _look(monitor: Monitor) -> Overview:
    return Overview(
        queues=sorted(await monitor.queues(), key=lambda each: -each.pending.value - each.processing),
        budgets=sorted(await monitor.budgets(), key=lambda each: (not each.is_paused, -each.fullness)),
        waiting=await monitor.waiting(),
        workers=await monitor.workers(),
        recent=await monitor.stats(RECENT_MINUTES * 60),
        lost_jobs=len(await monitor.lost_jobs()),
        now=await monitor.now(),
    )


def _parts(app: Queuety, seen: Overview, rows: int) -> list[RenderableType]:
    completed, failed = sum(each.completed for each in seen.recent), sum(each.failed for each in seen.recent)
    recent = f"last {RECENT_MINUTES} minutes: {completed:,} completed, {failed:,} failed"
    parts: list[RenderableType] = [
        Text.assemble((app.db.settings.schema, "bold cyan"), "  ", cell(seen.now), "  ", recent),
        *readings.lost_notice(seen.lost_jobs),
    ]
    limited = [
        each for each in seen.budgets if each.budget or each.rate or each.concurrency_limit or each.is_paused
    ]
    for shown, total in (
        (readings.queue_table(seen.queues[:rows], seen.now), len(seen.queues)),
        (readings.usage_table(limited[:rows], with_kind=True), len(limited)),
        (readings.waiting_table(seen.waiting[:rows], seen.now), len(seen.waiting)),
        (readings.worker_table(seen.workers[:rows], seen.now), len(seen.workers)),
    ):
        parts += [Text(), shown, *([Text(f"and {total - rows:,} more", style="dim")] if total > rows else [])]
    return parts
