"""`queuety dashboard`."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import typer

from queuety_async.cli.connected import operator_app
from queuety_async.cli.display.logs import set_up_logging
from queuety_async.cli.mistakes import needs_extra
from queuety_async.cli.target import AppOption, Dsn, Schema
from queuety_async.cli.typers import commands

LOOPBACK = "127.0.0.1"
cli = commands()


def dashboard_server() -> Callable[..., Coroutine[Any, Any, None]]:
    with needs_extra():
        from queuety_async.dashboard import serve
    return serve


@cli.command()
def dashboard(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Beyond loopback it needs a password.")
    ] = LOOPBACK,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8765,
    actions: Annotated[
        bool,
        typer.Option("--actions", help="Allow retrying, cancelling, signals, pauses and setting budgets."),
    ] = False,
    path: AppOption = None,
    dsn: Dsn = None,
    schema: Schema = None,
) -> None:
    """Serve the dashboard, until Ctrl-C. It is read-only unless given --actions.

    It prints a link with a random token. If QUEUETY_DASHBOARD_PASSWORD is set, browsers ask for that instead.
    """
    serve, app = dashboard_server(), operator_app(path, dsn, schema)
    set_up_logging("warning")
    password = os.environ.get("QUEUETY_DASHBOARD_PASSWORD", "").strip()
    asyncio.run(serve(app, host, port, actions=actions, password=password))
