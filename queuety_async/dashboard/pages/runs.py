"""The lists of workflow runs, of machines and of one run's children."""

from typing import Any

from queuety_async.dashboard.filters import STATUSES, filter_fields, read_filters
from queuety_async.dashboard.pages.run import find_run
from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.monitoring.trees import ORDERS
from queuety_async.operations.many import Section, verbs_for
from queuety_async.workflows.catalog import Runs


async def workflows(visit: Visit) -> Values:
    return await _runs(visit, visit.app.workflows, "workflows")


async def machines(visit: Visit) -> Values:
    return await _runs(visit, visit.app.machines, "machines")


async def children(visit: Visit) -> Values:
    tree = await visit.monitor.tree(visit.fields.required_number("id", "A run's id"))
    order = visit.fields.choice("sort", "The order", tuple(ORDERS)) or "spend"
    return {
        "tree": tree,
        "order": order,
        "orders": ORDERS,
        "listing": visit.sliced(tree.sorted_children(order)),
    }


async def _runs(visit: Visit, catalog: Runs[Any, Any], section: Section) -> Values:
    listing: Listing[Any] = Listing()
    hidden_id, verbs = None, []
    with visit.noting_problems():
        filters = read_filters(visit.fields, section)
        if (run_id := visit.fields.number("id", "A run's id")) is None:
            listing = visit.newest_first(await catalog.list(**filters, before=visit.before, limit=PAGE + 1))
            verbs = [] if visit.is_on_later_page else verbs_for(section, filters)
        elif found := await find_run(catalog, run_id, **filters):
            listing = Listing([found])
        elif await find_run(catalog, run_id):
            hidden_id = run_id
    return {
        "section": section,
        "query": visit.typed("id", *filter_fields(section)),
        "statuses": STATUSES[section],
        "verbs": verbs,
        "listing": listing,
        "hidden_id": hidden_id,
    }
