"""The page of one workflow run or machine."""

from collections.abc import Mapping
from typing import Any

from queuety_async.dashboard import excerpts
from queuety_async.dashboard.excerpts import StepHistory
from queuety_async.dashboard.pages.money import spent_on
from queuety_async.dashboard.pages.visit import Values, Visit
from queuety_async.dashboard.picture import draw
from queuety_async.errors import NotFound
from queuety_async.machines.handle import MachineStatus
from queuety_async.monitoring import Diagram
from queuety_async.monitoring.ledger import Charges
from queuety_async.monitoring.run_limits import run_limits
from queuety_async.operations import signals
from queuety_async.workflows.catalog import Runs
from queuety_async.workflows.engine.definition import Definition

SHOWN_JOBS = 12
SHOWN_BRANCHES = 20


async def run(visit: Visit) -> Values:
    app, run_id = visit.app, visit.fields.required_number("id", "A run's id")
    definition = await visit.monitor.definition(run_id)
    status = await find_run(app.machines if definition.is_machine else app.workflows, run_id)
    if status is None:
        raise NotFound(f"Run {run_id} has just been purged.")
    if isinstance(status, MachineStatus):
        current = definition.positions.get(status.current_state)
    else:
        current = len(definition.steps) if status.current_step is None else status.current_step
    histories = await excerpts.step_histories(app.db, run_id)
    tree = await visit.monitor.tree(run_id)
    jobs = await app.jobs.list(workflow_id=run_id, limit=SHOWN_JOBS + 1)
    return (
        await excerpts.run_values(app.db, run_id)
        | await spent_on(visit, Charges(app.db, run_ids=[each.id for each in tree.runs() if each.spend]))
        | _signal_form(definition, status)
        | {
            "run": status,
            "section": "machines" if definition.is_machine else "workflows",
            "picture": draw(
                Diagram.of(definition), current, status.status, histories, is_machine=definition.is_machine
            ),
            "can_retry": not definition.is_machine and can_retry(status, histories),
            "limits": run_limits(status.budget),
            "tree": tree,
            "branches": tree.outline(SHOWN_BRANCHES),
            "jobs": jobs[:SHOWN_JOBS],
            "has_more_jobs": len(jobs) > SHOWN_JOBS,
            "lost": await visit.monitor.lost_jobs(),
        }
    )


async def find_run(catalog: Runs[Any, Any], run_id: int) -> Any:
    """A list leaves out the state, which `status()` would fetch whole."""
    return next((run for run in await catalog.list(before=run_id + 1, limit=1) if run.id == run_id), None)


def can_retry(run: Any, histories: Mapping[str, StepHistory]) -> bool:
    """A run whose steps have been compensated can't go on from where it failed."""
    return run.status == "failed" and not any(each.was_compensated for each in histories.values())


def _signal_form(definition: Definition, run: Any) -> Values:
    """The names that the form offers, and those of them that the run waits for now."""
    if isinstance(run, MachineStatus):
        edges = signals.current_state(definition, run.current_state).edges
        events = list(dict.fromkeys(edge.event for edge in edges))
        needs = f"In this state it takes: {', '.join(events)}." if events else None
        return {"offered": events, "awaited": events, "needs": needs}
    wait = signals.current_wait(definition, run)
    awaited = wait.signals if wait else ()
    offered = list(dict.fromkeys([*awaited, *signals.signal_names(definition)]))
    return {"offered": offered, "awaited": awaited, "needs": wait and signals.needs_of(wait)}
