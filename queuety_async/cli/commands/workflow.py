"""`queuety workflow`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.check_replay import add_check_replay
from queuety_async.cli.commands.diagram import add_diagram
from queuety_async.cli.commands.runs import add_changing, add_reading, read_limit
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, reported
from queuety_async.cli.inputs import Id
from queuety_async.cli.typers import group
from queuety_async.operations import runs, signals
from queuety_async.workflows.building.builder import Workflow

cli = group()
add_reading(cli, "run", lambda app: app.workflows)
add_diagram(cli, Workflow, lambda app: app.workflows)
add_check_replay(cli)


@connected(cli)
async def signal(
    app: Queuety,
    run_id: Id,
    name: Annotated[str, typer.Argument(metavar="SIGNAL")],
    payload: inputs.Payload = None,
    key: inputs.Key = None,
) -> Report:
    """Send one a signal."""
    return reported(await signals.signal(app, run_id, name, inputs.read_payload(payload), key))


@connected(cli)
async def pause(app: Queuety, run_id: Id) -> Report:
    """Let the current step finish, and hold the next."""
    return reported(await runs.pause(app.workflows.get(run_id)))


@connected(cli)
async def resume(app: Queuety, run_id: Id) -> Report:
    """Let a paused one go on."""
    return reported(await runs.resume(app.workflows.get(run_id)))


@connected(cli)
async def retry(
    app: Queuety,
    run_id: Id,
    limits: Annotated[
        list[str] | None,
        typer.Option("--set-limit", metavar="LIMIT=N", help="Change a limit first, such as max_spend=2000."),
    ] = None,
) -> Report:
    """Restart a failed one at its failed step."""
    return reported(await runs.retry(app.workflows.get(run_id), dict(map(read_limit, limits or ()))))


@connected(cli)
async def fork(
    app: Queuety,
    run_id: Id,
    at: Annotated[int | None, typer.Option(metavar="N", help="The transition. Default: the last.")] = None,
) -> Report:
    """Start a new run from a point in one's timeline."""
    return reported(await runs.now_at(await app.workflows.get(run_id).fork(at)))


add_changing(cli, "run", lambda app: app.workflows)
