"""The page that says what an action on many would touch, before it is taken."""

from queuety_async.dashboard.filters import filter_fields, read_many
from queuety_async.dashboard.pages.visit import Values, Visit


async def many(visit: Visit) -> Values:
    action = read_many(visit.app, visit.fields)
    query = visit.typed(*filter_fields(action.section))
    return {
        "section": action.section,
        "verb": action.verb,
        "noun": action.noun,
        "count": await action.count(),
        "query": {field: text for field, text in query.items() if text},
        "before": visit.before,
    }
