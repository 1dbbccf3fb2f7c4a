"""`queuety workflow diagram` and `queuety machine diagram`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import Json, operator_app, run
from queuety_async.cli.display.output import Report, lines
from queuety_async.cli.target import AppOption, Dsn, Schema, imported
from queuety_async.monitoring import Monitor, mermaid
from queuety_async.workflows.building.blueprint import Blueprint
from queuety_async.workflows.catalog import Runs
from queuety_async.workflows.engine.definition import Definition

Source = Annotated[
    str,
    typer.Argument(
        metavar="ID|MODULE:NAME", help="An id, or a definition. With --app, NAME alone is in its module."
    ),
]


def add_diagram(
    cli: typer.Typer, kind: type[Blueprint], runs_of: Callable[[Queuety], Runs[Any, Any]]
) -> None:
    async def followed_by(app: Queuety, run_id: int) -> Definition:
        await runs_of(app).get(run_id).status()
        return await Monitor(app).definition(run_id)

    @cli.command()
    def diagram(
        source: Source, as_json: Json = False, path: AppOption = None, dsn: Dsn = None, schema: Schema = None
    ) -> None:
        """Print a definition as a Mermaid flowchart."""
        if source.strip().isdecimal():
            app = operator_app(path, dsn, schema)
            definition = run(app, lambda: followed_by(app, int(source)))
        else:
            if ":" not in source and path is not None:
                source = f"{path.partition(':')[0]}:{source}"
            definition = imported(source, None, kind).definition
        text = mermaid(definition)
        Report({"name": definition.name, "hash": definition.hash, "mermaid": text}, lines(text)).show(
            as_json=as_json
        )
