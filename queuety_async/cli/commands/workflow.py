"""`queuety workflow`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.check_replay import add_check_replay
from queuety_async.cli.commands.diagram import add_diagram
from queuety_async.cli.commands.runs import add_changing, add_reading, read_limit, run_filters
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, counted, progress, reported
from queuety_async.cli.inputs import Id
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.operations import runs, signals
from queuety_async.workflows.building.builder import Workflow
from queuety_async.workflows.catalog import RunFilters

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


@connected(cli, filters=run_filters)
async def retry(
    app: Queuety,
    filters: RunFilters,
    run_id: inputs.OptionalId = None,
    is_all: inputs.All = False,
    limits: Annotated[
        list[str] | None,
        typer.Option("--set-limit", metavar="LIMIT=N", help="Change a limit first, such as max_spend=2000."),
    ] = None,
) -> Report:
    """Restart a failed one at its failed step, or all that match."""
    inputs.check_one_or_all(run_id, is_all, filters)
    if run_id is not None:
        return reported(await runs.retry(app.workflows.get(run_id), dict(map(read_limit, limits or ()))))
    if limits:
        raise Mistake("--set-limit changes one run. Give its id in place of --all.")
    with progress("Retried") as count_to:
        count = await app.workflows.retry_all(on_progress=count_to, **filters)
    return Report({"retried": count}, f"Retried {counted(count, 'run')}.")


@connected(cli)
async def fork(
    app: Queuety,
    run_id: Id,
    at: Annotated[int | None, typer.Option(metavar="N", help="The transition. Default: the last.")] = None,
) -> Report:
    """Start a new run from a point in one's timeline."""
    return reported(await runs.now_at(await app.workflows.get(run_id).fork(at)))


add_changing(cli, "run", lambda app: app.workflows)
