"""`queuety workflow`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.check_replay import add_check_replay
from queuety_async.cli.commands.diagram import add_diagram
from queuety_async.cli.commands.many import act_on_many
from queuety_async.cli.commands.runs import add_changing, add_reading, read_limit, run_filters
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, reported, status, table
from queuety_async.cli.inputs import Id
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor
from queuety_async.operations import runs, signals
from queuety_async.workflows.building.builder import Workflow
from queuety_async.workflows.catalog import RunFilters

cli = group()
add_reading(cli, "run", lambda app: app.workflows)
add_diagram(cli, Workflow, lambda app: app.workflows)
add_check_replay(cli)


@connected(cli)
async def calls(app: Queuety, run_id: Id) -> Report:
    """Show a durable function's latest calls, and what it waits for."""
    monitor = Monitor(app)
    if not (await monitor.definition(run_id)).is_durable:
        raise Mistake(f"Run {run_id} is not a durable function's. Its timeline shows its steps.")
    found, now = await monitor.calls(run_id), await monitor.now()
    rows = (
        (
            each.kind,
            each.title,
            status(each.status),
            each.job_id or each.child_id,
            (each.started_at or each.ended_at or now) - each.called_at,
            each.started_at and (each.ended_at or now) - each.started_at,
            each.attempts,
            each.spend,
            each.why_it_waits or each.result or each.error,
        )
        for each in found.calls
    )
    headers = "Kind", "Call", "Status", "ID", "Waited", "Ran", "Attempts", "Spend", "Result"
    notes = ["These are only its latest calls."] if found.is_capped else []
    if found.why_body_waits:
        notes.append(f"It can't go on: {found.why_body_waits}")
    return Report(found, table(headers, rows, "It has made no call yet.", spare=("ID", "Attempts")), *notes)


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
    return await act_on_many(app, "workflows", "retry", filters)


@connected(cli)
async def fork(
    app: Queuety,
    run_id: Id,
    at: Annotated[int | None, typer.Option(metavar="N", help="The transition. Default: the last.")] = None,
) -> Report:
    """Start a new run from a point in one's timeline."""
    return reported(await runs.now_at(await app.workflows.get(run_id).fork(at)))


add_changing(cli, "run", lambda app: app.workflows)
