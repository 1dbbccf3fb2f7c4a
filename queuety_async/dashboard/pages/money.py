"""The pages of accounts and of charges."""

from collections.abc import AsyncIterator
from datetime import timedelta

from starlette.responses import Response, StreamingResponse

from queuety_async.dashboard.pages.visit import PAGE, Listing, Values, Visit
from queuety_async.dashboard.spend_chart import column_starts, spend_chart
from queuety_async.monitoring.accounts import (
    AccountOrder,
    FoundAccount,
    allowances_under,
    find_accounts,
    pattern_allowances,
    period_start,
    spent_since,
)
from queuety_async.monitoring.ledger import WINDOW, LedgerFilter, LedgerRow
from queuety_async.monitoring.ledger_csv import ledger_csv

ORDERS: tuple[AccountOrder, ...] = ("busiest", "name")
SPANS = {"24h": timedelta(days=1), "7d": timedelta(days=7), "30d": timedelta(days=30)}
SHOWN_CHARGES = 10


async def accounts(visit: Visit) -> Values:
    listing: Listing[FoundAccount] = Listing()
    order = visit.fields.choice("sort", "The order", ORDERS) or "busiest"
    with visit.noting_problems():
        search = visit.fields.name("name", "The name")
        found = await find_accounts(visit.app.db, search, order, skip=visit.skip, limit=PAGE + 1)
        listing = visit.sliced(found, skipped=visit.skip)
    return {
        "query": visit.typed("name"),
        "order": order,
        "listing": listing,
        "patterns": await pattern_allowances(visit.app.db),
    }


async def account(visit: Visit) -> Values:
    db, name = visit.app.db, visit.fields.exact("name")
    balance = await visit.app.accounts.balance(name)
    spans = ["period", *SPANS] if balance.resets_at else list(SPANS)
    span = visit.fields.choice("span", "The span", spans) or ("period" if balance.resets_at else "30d")
    if span == "period":
        start, end = await period_start(db, balance), balance.resets_at
    else:
        start, end = visit.now - SPANS[span], visit.now
    assert start is not None and end is not None
    starts = column_starts(start, end)
    spent = await spent_since(db, name, [each for each in starts if each <= visit.now])
    # The limit can be drawn only against a total that began with the allowance's period.
    if span == "period" or balance.per is None:
        chart = spend_chart(starts, end, spent, balance.spent, balance.limit)
    else:
        chart = spend_chart(starts, end, spent, spent[0], None)
    in_span = LedgerFilter(db, account=name, since=starts[0])
    latest, _ = await in_span.page(SHOWN_CHARGES)
    return await spent_on(visit, in_span) | {
        "balance": balance,
        "is_set": any(not each.is_declared for each in await allowances_under(db, name)),
        "span": span,
        "spans": spans,
        "chart": chart,
        "charges": latest,
        "scope": {"account": name, "since": starts[0].isoformat()},
    }


async def charges(visit: Visit) -> Values:
    listing: Listing[LedgerRow] = Listing()
    values: Values = {"breakdown": None}
    with visit.noting_problems():
        matching = await _matching(visit)
        rows, next_id = await matching.page(PAGE, visit.before and visit.before - 1)
        listing = visit.paged(rows, next_id)
        values = await spent_on(visit, matching)
    query = visit.typed("status", "account", "run", "job", "label", "since", "until")
    return values | {"query": query, "listing": listing}


async def export(visit: Visit) -> Response:
    pieces = ledger_csv(await _matching(visit))
    first = await anext(pieces)  # Until the response has begun, an error can still be shown as a page.

    async def body() -> AsyncIterator[str]:
        yield first
        async for piece in pieces:
            yield piece

    headers = {"Content-Disposition": 'attachment; filename="charges.csv"'}
    return StreamingResponse(body(), media_type="text/csv", headers=headers)


async def spent_on(visit: Visit, matching: LedgerFilter) -> Values:
    breakdown = await matching.breakdown(visit.fields.name("by", "The label's name"))
    run_ids = [int(share.key) for share in breakdown.by_run if share.key]
    return {"breakdown": breakdown, "window": WINDOW, "run_names": await visit.monitor.run_names(run_ids)}


async def _matching(visit: Visit) -> LedgerFilter:
    fields = visit.fields
    matching = LedgerFilter(
        visit.app.db,
        account=fields.name("account", "The account's name"),
        job_id=fields.number("job", "A job's id"),
        since=fields.moment("since", "Since"),
        until=fields.moment("until", "Until"),
        labels=fields.pair("label", "A label", "model=large"),
        only_unsettled=fields.choice("status", "The status", ["unsettled"]) is not None,
    )
    run_id = fields.number("run", "A run's id")
    return matching if run_id is None else await matching.of_tree(run_id)
