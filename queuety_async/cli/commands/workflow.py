"""`queuety workflow`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.diagram import add_diagram
from queuety_async.cli.commands.runs import add_changing, add_reading, now_at
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report
from queuety_async.cli.inputs import Id
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor
from queuety_async.workflows.building.builder import Workflow
from queuety_async.workflows.steps import WaitForSignals

cli = group()
add_reading(cli, "run", lambda app: app.workflows)
add_diagram(cli, Workflow, lambda app: app.workflows)


@connected(cli)
async def signal(
    app: Queuety,
    run_id: Id,
    name: Annotated[str, typer.Argument(metavar="SIGNAL")],
    payload: inputs.Payload = None,
    key: inputs.Key = None,
) -> Report:
    """Send one a signal."""
    run = app.workflows.get(run_id)
    await run.signal(name, inputs.read_payload(payload), idempotency_key=key)
    steps = (await Monitor(app).definition(run_id)).steps
    awaited = {each: None for step in steps if isinstance(step, WaitForSignals) for each in step.signals}
    if name in awaited:
        return await now_at(run)
    others = f" Its steps wait for: {', '.join(awaited)}." if awaited else ""
    return await now_at(run, f"The signal {name!r} is stored, but no step waits for it.{others}")


@connected(cli)
async def pause(app: Queuety, run_id: Id) -> Report:
    """Let the current step finish, and hold the next."""
    run = app.workflows.get(run_id)
    await run.pause()
    return await now_at(run)


@connected(cli)
async def resume(app: Queuety, run_id: Id) -> Report:
    """Let a paused one go on."""
    run = app.workflows.get(run_id)
    await run.resume()
    return await now_at(run)


@connected(cli)
async def retry(app: Queuety, run_id: Id) -> Report:
    """Restart a failed one at its failed step."""
    run = app.workflows.get(run_id)
    await run.retry()
    return await now_at(run)


@connected(cli)
async def fork(
    app: Queuety,
    run_id: Id,
    at: Annotated[int | None, typer.Option(metavar="N", help="The transition. Default: the last.")] = None,
) -> Report:
    """Start a new run from a point in one's timeline."""
    return await now_at(await app.workflows.get(run_id).fork(at))


add_changing(cli, "run", lambda app: app.workflows)
