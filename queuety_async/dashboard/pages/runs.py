"""The lists of workflow runs, of machines and of one run's children."""

from typing import Any

from queuety_async.dashboard.pages.run import find_run
from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.machines.handle import MachinePhase
from queuety_async.monitoring.trees import ORDERS
from queuety_async.workflows.catalog import Runs
from queuety_async.workflows.status import WorkflowState


async def workflows(visit: Visit) -> Values:
    return await _runs(visit, visit.app.workflows, list(WorkflowState)) | {"section": "workflows"}


async def machines(visit: Visit) -> Values:
    return await _runs(visit, visit.app.machines, list(MachinePhase)) | {"section": "machines"}


async def children(visit: Visit) -> Values:
    tree = await visit.monitor.tree(visit.fields.required_number("id", "A run's id"))
    order = visit.fields.choice("sort", "The order", tuple(ORDERS)) or "spend"
    return {
        "tree": tree,
        "order": order,
        "orders": ORDERS,
        "listing": visit.sliced(tree.sorted_children(order)),
    }


async def _runs(visit: Visit, catalog: Runs[Any, Any], statuses: list[str]) -> Values:
    fields = visit.fields
    listing: Listing[Any] = Listing()
    hidden_id = None
    with visit.noting_problems():
        tags = fields.pair("tag", "A tag", "tenant=acme")
        filters: dict[str, Any] = {
            "status": fields.choice("status", "The status", statuses),
            "name": fields.name("name", "The name"),
            "account": fields.name("account", "The account's name"),
            "parent_id": fields.number("parent", "A parent's id"),
        }
        if (run_id := fields.number("id", "A run's id")) is None:
            listing = visit.newest_first(
                await catalog.list(**filters, tags=tags, before=visit.before, limit=PAGE + 1)
            )
        elif found := await find_run(catalog, run_id):
            has_tags = (tags or {}).items() <= found.tags.items()
            if has_tags and all(value in (None, getattr(found, field)) for field, value in filters.items()):
                listing = Listing([found])
            else:
                hidden_id = run_id
    return {
        "query": visit.typed("id", "status", "name", "account", "tag", "parent"),
        "statuses": statuses,
        "listing": listing,
        "hidden_id": hidden_id,
    }
