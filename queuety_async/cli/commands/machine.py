"""`queuety machine`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.diagram import add_diagram
from queuety_async.cli.commands.runs import add_changing, add_reading
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, reported
from queuety_async.cli.typers import group
from queuety_async.machines.builder import Machine
from queuety_async.operations import signals

cli = group()
add_reading(cli, "machine", lambda app: app.machines)
add_diagram(cli, Machine, lambda app: app.machines)


@connected(cli)
async def send(
    app: Queuety,
    machine_id: inputs.Id,
    event: Annotated[str, typer.Argument(metavar="EVENT")],
    payload: inputs.Payload = None,
    key: inputs.Key = None,
) -> Report:
    """Send one an event. A transition with a guard needs --app."""
    return reported(await signals.send(app, machine_id, event, inputs.read_payload(payload), key))


add_changing(cli, "machine", lambda app: app.machines)
