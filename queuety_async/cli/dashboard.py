"""`queuety dashboard`."""

import asyncio
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from queuety_async.cli.connected import operator_app
from queuety_async.cli.logs import set_up_logging
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.target import AppOption, Dsn, Schema
from queuety_async.cli.typers import commands

LOOPBACK = "127.0.0.1"
cli = commands()


def dashboard_server() -> Callable[..., Coroutine[Any, Any, None]]:
    if not all(find_spec(module) for module in ("jinja2", "starlette", "uvicorn")):
        raise Mistake("The dashboard is an extra. Install it with: pip install 'queuety-async[dashboard]'")
    from queuety_async.dashboard import serve

    return serve


@cli.command()
def dashboard(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. It has no login, so keep it private.")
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
    """Serve the dashboard, until Ctrl-C. It is read-only unless given --actions."""
    serve, app = dashboard_server(), operator_app(path, dsn, schema)
    set_up_logging("warning")

    def announce(url: str) -> None:
        print(f"The dashboard is at {url}", flush=True)

    asyncio.run(serve(app, host, port, actions=actions, on_ready=announce))
