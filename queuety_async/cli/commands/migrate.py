"""`queuety migrate`."""

import dataclasses

from queuety_async.app import Queuety
from queuety_async.cli.connected import Json, run
from queuety_async.cli.display.output import Report, counted
from queuety_async.cli.target import AppArgument, Dsn, Schema, find_app
from queuety_async.cli.typers import commands
from queuety_async.store.schema import READ_VERSION

cli = commands()


@cli.command()
def migrate(path: AppArgument = None, as_json: Json = False, dsn: Dsn = None, schema: Schema = None) -> None:
    """Install or upgrade the schema. Given an app, also store its handlers, budgets, rates and schedules."""
    app = find_app(path, dsn, schema)
    app.db.settings = dataclasses.replace(app.db.settings, migrate=True)
    app.open_resources = None  # a deploy step has no use for the handlers' clients, nor their secrets
    run(app, lambda: _report(app, is_declared=path is not None)).show(as_json=as_json)


async def _report(app: Queuety, *, is_declared: bool) -> Report:
    [(version, _)] = await app.db.fetch(READ_VERSION)
    schema, handlers, schedules = app.db.settings.schema, app.registry.handlers, app.schedules.declared
    said = f"The schema {schema!r} is up to date, at version {version}."
    if is_declared:
        said += f" Stored {counted(len(handlers), 'handler')} and {counted(len(schedules), 'schedule')}."
    data = {
        "schema": schema,
        "version": version,
        "handlers": sorted(handlers),
        "schedules": sorted(schedules),
    }
    return Report(data, said)
