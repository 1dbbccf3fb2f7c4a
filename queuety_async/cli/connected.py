"""Make a command of an async function that takes an open app and returns a report."""

import asyncio
import atexit
import dataclasses
import gc
import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import asyncpg
import typer

from queuety_async.app import Queuety
from queuety_async.cli.display.output import Report
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.target import AppOption, Dsn, Schema, find_app

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Awaitable[Report]])

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def operator_app(path: str | None, dsn: str | None, schema: str | None) -> Queuety:
    """An app whose opening changes nothing. Of the user's own it has only the address and the guards."""
    own, app = find_app(path, dsn, schema), Queuety()
    app.db.settings = dataclasses.replace(own.db.settings, migrate=False)
    app.registry.guards.update(own.registry.guards)
    return app


def exit_quickly() -> None:
    """For a command that runs no handler. The collections that Python makes as it exits only cost it time."""
    atexit.register(gc.freeze)


def run(app: Queuety, work: Callable[[], Awaitable[T]]) -> T:
    """Await `work()` with the app open."""

    async def opened() -> T:
        async with app:
            return await work()

    exit_quickly()
    try:
        return asyncio.run(opened())
    except asyncpg.PostgresError as error:  # such as a role that may only read
        raise Mistake(f"PostgreSQL refused: {error}") from error


def connected(
    cli: typer.Typer, name: str | None = None, *, filters: Callable[..., object] | None = None
) -> Callable[[F], F]:
    """Add `function(app, ...)` to `cli`, with `--json`, `--app`, `--dsn` and `--schema` too.

    A function that needs to know of `--json` takes `as_json`. The parameters of `filters` become options
    too, and the function gets what that returns as `filters`.
    """

    def add(function: F) -> F:
        def command(
            *,
            as_json: Json = False,
            path: AppOption = None,
            dsn: Dsn = None,
            schema: Schema = None,
            **own: Any,
        ) -> int:
            if filters is not None:
                own["filters"] = filters(**{each.name: own.pop(each.name) for each in filter_options})
            app = operator_app(path, dsn, schema)
            report = run(app, lambda: function(app, **own, **({"as_json": as_json} if is_told else {})))
            report.show(as_json=as_json)
            return report.exit_code

        _, *parameters = inspect.signature(function).parameters.values()
        is_told = any(parameter.name == "as_json" for parameter in parameters)
        filter_options = [*inspect.signature(filters).parameters.values()] if filters else []
        own = [
            each for each in parameters if each.name != "as_json" and not (filters and each.name == "filters")
        ]
        own += filter_options
        *shared, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
        cli.command(name or function.__name__.replace("_", "-"), help=function.__doc__)(command)
        return function

    return add
