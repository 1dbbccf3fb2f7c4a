"""The pages Budgets, Waiting and Permits."""

from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.limits.scopes import ScopeKind
from queuety_async.monitoring import BudgetUsage, Waiting

SCOPE_KINDS: tuple[ScopeKind, ...] = ("queue", "group", "handler")


async def budgets(visit: Visit) -> Values:
    listing: Listing[BudgetUsage] = Listing()
    with visit.noting_problems():
        search = visit.fields.name("name", "The name")
        found = await visit.monitor.budgets(
            search=search,
            most_idle=min(visit.skip + PAGE + 1, 2**31 - 1),
            also=await _scopes_without_a_row(visit, search),
        )
        listing = visit.sliced(tightest_first(found))
        # A row that somebody is using stays on the page, with true figures, after its scope has gone idle.
        rows = list(listing.rows)
        for kind in SCOPE_KINDS:
            shown = {each.name for each in rows if each.kind == kind}
            kept = set(visit.request.query_params.getlist(f"keep_{kind}")[:PAGE]) - shown
            rows += [await visit.monitor.budget(kind, name) for name in kept]
        listing = Listing(rows, listing.previous, listing.next)
    return {"query": visit.typed("name"), "listing": listing, "lost": await visit.monitor.lost_jobs()}


async def _scopes_without_a_row(visit: Visit, search: str | None) -> list[tuple[ScopeKind, str]]:
    """Groups that have no limit of their own and run nothing, but that have jobs waiting or are asked for."""
    waiting = await visit.monitor.waiting(search, limit=PAGE)
    groups = {each.concurrency_group for each in waiting}
    groups |= {
        each.scope.removeprefix("group:")
        for each in waiting
        if each.scope and each.scope.startswith("group:")
    }
    if search is not None and (await visit.monitor.budget("group", search)).budget:
        groups.add(search)
    return [("group", name) for name in groups if name and (search or "").lower() in name.lower()]


async def waiting(visit: Visit) -> Values:
    listing: Listing[Waiting] = Listing()
    keys = []
    with visit.noting_problems():
        search = visit.fields.name("name", "The search")
        found = await visit.monitor.waiting(search, skip=visit.skip, limit=PAGE + 1)
        listing = visit.sliced(found, skipped=visit.skip)
        keys = await visit.monitor.blocked_keys(search)
    return {
        "query": visit.typed("name"),
        "listing": listing,
        "blocked_keys": keys,
        "lost": await visit.monitor.lost_jobs(),
    }


async def permits(visit: Visit) -> Values:
    found = None
    with visit.noting_problems():
        found = await visit.monitor.permits(visit.fields.name("name", "The search"))
    return {"query": visit.typed("name"), "permits": found}


def tightest_first(budgets: list[BudgetUsage]) -> list[BudgetUsage]:
    """Fullness is rounded, so that rows don't change places with every job that starts."""
    return sorted(
        budgets,
        key=lambda b: (not b.is_paused, not is_limited(b), -round(min(b.fullness, 1), 1), not b.is_pattern),
    )


def is_limited(usage: BudgetUsage) -> bool:
    return bool(usage.budget or usage.rate or usage.concurrency_limit or usage.is_paused)
