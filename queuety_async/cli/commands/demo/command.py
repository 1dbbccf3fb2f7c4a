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
from queuety_async.cli.commands.demo.tour import Tour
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
    """Digest a folder's text files with a guarded workflow, on two workers. It leaves nothing behind."""
    path = Path(asyncio.__file__).parent if folder is None else Path(os.path.expanduser(folder)).absolute()
    try:
        os.scandir(path).close()
    except OSError as error:
        raise Mistake(f"The folder {str(path)!r} can't be read: {str(error.strerror).lower()}.") from error
    serve = dashboard_server() if dashboard else None
    set_up_logging("critical")  # the report names each file whose job was buried
    tour = Tour(path)
    with ExitStack() as server:
        if dsn and dsn.strip():
            tour.screen.title(path, "yours, in a schema that is dropped at the end")
        else:
            tour.screen.title(path, "a throwaway PostgreSQL, removed at the end")
            dsn = server.enter_context(throwaway({"fsync": "off"})).dsn
        try:
            asyncio.run(_take(tour, dsn, serve))
        except asyncio.CancelledError:
            raise typer.Exit(128 + signal.SIGTERM) from None


async def _take(tour: Tour, dsn: str, serve: Callable[..., Coroutine[Any, Any, None]] | None) -> None:
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, task.cancel
    )  # so that the schema is dropped
    async with tour.working(dsn) as (app, digest):
        await tour.show(digest)
        if serve is None:
            tour.screen.farewell()
            return
        busy = asyncio.create_task(tour.keep_busy(digest))
        try:
            await serve(app, LOOPBACK, 0, actions=True, on_ready=tour.screen.dashboard)
        finally:
            busy.cancel()
            await asyncio.wait([busy])
