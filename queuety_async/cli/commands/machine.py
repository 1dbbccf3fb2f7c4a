"""`queuety machine`."""

from typing import Annotated

import asyncpg
import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.diagram import add_diagram
from queuety_async.cli.commands.runs import add_changing, add_reading, now_at
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.errors import QueuetyError
from queuety_async.machines.builder import Machine
from queuety_async.values.text import described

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
    machine = app.machines.get(machine_id)
    try:
        await machine.send(event, inputs.read_payload(payload), idempotency_key=key)
    except (QueuetyError, OSError, asyncpg.PostgresError):
        raise
    except Exception as error:  # send() lets a guard's own error through
        raise Mistake(f"A guard failed on {event!r}, so nothing was changed: {described(error)}") from error
    return await now_at(machine)


add_changing(cli, "machine", lambda app: app.machines)
