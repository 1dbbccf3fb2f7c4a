"""The command: it finds the folder and the database, and starts the tour."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from queuety_async.cli.commands.dashboard import LOOPBACK, dashboard_server
from queuety_async.cli.commands.demo.meter import Meter
from queuety_async.cli.commands.demo.screen import Screen
from queuety_async.cli.commands.demo.showcase import Showcase
from queuety_async.cli.commands.demo.tour import WORKERS, Tour
from queuety_async.cli.display.logs import set_up_logging
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import commands
from queuety_async.localdb import throwaway

cli = commands()


@cli.command()
def demo(
    folder: Annotated[
        str | None,
        typer.Argument(
            metavar="[FOLDER]", help="Default: the source of Python's asyncio.", show_default=False
        ),
    ] = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Then serve the dashboard, with live work, until Ctrl-C.")
    ] = False,
    dsn: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="QUEUETY_DSN", help="Use a schema of its own here. Default: a throwaway."
        ),
    ] = None,
) -> None:
    """See a durable function outlive its worker, and an allowance stop a loop. It leaves nothing behind."""
    path = Path(asyncio.__file__).parent if folder is None else Path(os.path.expanduser(folder)).absolute()
    try:
        os.scandir(path).close()
    except OSError as error:
        raise Mistake(f"The folder {str(path)!r} can't be read: {str(error.strerror).lower()}.") from error
    serve = dashboard_server() if dashboard else None
    set_up_logging("critical")  # The demo itself tells of each failure.
    meter = Meter()
    screen = Screen(meter, WORKERS)
    with ExitStack() as server:
        if dsn and dsn.strip():
            screen.title(path, "yours, in a schema that is dropped at the end")
        else:
            screen.title(path, "a throwaway PostgreSQL, removed at the end")
            dsn = server.enter_context(throwaway({"fsync": "off"})).dsn
        try:
            asyncio.run(_take(Tour(path, dsn, meter, screen), screen, serve))
        except asyncio.CancelledError:
            raise typer.Exit(128 + signal.SIGTERM) from None


async def _take(tour: Tour, screen: Screen, serve: Callable[..., Coroutine[Any, Any, None]] | None) -> None:
    task = asyncio.current_task()
    assert task is not None
    # The task is cancelled rather than the process ended, so that the schema is dropped.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with tour.working():
        await tour.show()
        if serve is None:
            screen.farewell()
            return
        showcase = Showcase(tour.dsn, tour.schema)
        async with showcase.app, asyncio.TaskGroup() as tasks:
            tasks.create_task(showcase.run())
            await serve(showcase.app, LOOPBACK, 0, actions=True, on_ready=screen.dashboard)
