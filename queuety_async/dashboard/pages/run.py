"""The page of one run of a workflow, a durable function or a machine."""

from typing import Any

from queuety_async.dashboard import excerpts
from queuety_async.dashboard.pages.money import spent_on
from queuety_async.dashboard.pages.visit import Values, Visit
from queuety_async.dashboard.picture import draw
from queuety_async.dashboard.time_axis import time_axis
from queuety_async.errors import NotFound
from queuety_async.machines.handle import MachineStatus
from queuety_async.monitoring import Branch, Diagram
from queuety_async.monitoring.ledger import LedgerFilter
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
    tree = await visit.monitor.tree(run_id)
    jobs = await app.jobs.list(workflow_id=run_id, limit=SHOWN_JOBS + 1)
    return (
        await excerpts.run_values(app.db, run_id)
        | await spent_on(visit, LedgerFilter(app.db, run_ids=[each.id for each in tree.runs() if each.spend]))
        | await (_calls(visit, tree) if definition.is_durable else _steps(visit, definition, status))
        | {
            "run": status,
            "section": "machines" if definition.is_machine else "workflows",
            "can_retry": not definition.is_machine and await excerpts.can_retry(app.db, status),
            "limits": run_limits(status.budget, is_durable=definition.is_durable),
            "tree": tree,
            "branches": tree.outline(SHOWN_BRANCHES),
            "jobs": jobs[:SHOWN_JOBS],
            "has_more_jobs": len(jobs) > SHOWN_JOBS,
            "lost": await visit.monitor.lost_jobs(),
        }
    )


async def _steps(visit: Visit, definition: Definition, run: Any) -> Values:
    if isinstance(run, MachineStatus):
        current = definition.positions.get(run.current_state)
    else:
        current = len(definition.steps) if run.current_step is None else run.current_step
    histories = await excerpts.step_histories(visit.app.db, run.id)
    picture = draw(Diagram.of(definition), current, run.status, histories, is_machine=definition.is_machine)
    return {"picture": picture, "calls": None} | _signal_form(definition, run)


async def _calls(visit: Visit, tree: Branch) -> Values:
    calls = await visit.monitor.calls(tree.id)
    return {
        "calls": calls,
        "axis": time_axis(calls.calls, visit.now),
        "branch_totals": {child.id: child.total_spend for child in tree.children},
        "result": await excerpts.function_result(visit.app.db, tree.id),
        "offered": calls.signals,
        "awaited": calls.signals,
        "needs": None,
    }


async def find_run(catalog: Runs[Any, Any], run_id: int, **filters: Any) -> Any:
    """A list leaves out the state, which `status()` would fetch whole."""
    return next(
        (run for run in await catalog.list(**filters, before=run_id + 1, limit=1) if run.id == run_id), None
    )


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
