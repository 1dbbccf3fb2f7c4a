"""Refuse, at dispatch, work that needs more than a whole budget or rate."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from queuety_async.errors import BudgetExceeded
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session

# A limit lowered by another process within this time shows only later: the job then waits, and says so.
FRESH_FOR = 0.25
FIND = """
SELECT key, budget, (SELECT min(units) FROM jsonb_to_recordset(rates) AS rate (units bigint))
FROM generate_series(1, cardinality($1::text[]), 50) AS k,
    unnest(queuety.find_limits(($1::text[])[k : k + 49], queuety.now()))
"""


class Need(NamedTuple):
    handler: str
    queue: str
    groups: tuple[tuple[str, int, int], ...]
    """Each group's name, and what the work takes of its budget and of its rates."""
    cost_units: int
    rate_units: int

    def heavy_amounts(self) -> dict[str, tuple[int, int]]:
        """The cost and the rate units by scope, where they could be too much. No limit is below 1."""
        amounts: dict[str, tuple[int, int]] = {}
        for group, cost_units, rate_units in self.groups:
            cost_before, rate_before = amounts.get(f"group:{group}", (0, 0))
            amounts[f"group:{group}"] = cost_before + cost_units, rate_before + rate_units
        amounts[f"queue:{self.queue}"] = self.cost_units, self.rate_units
        return {scope: pair for scope, pair in amounts.items() if max(pair) > 1}


class Ceilings:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[str, Any] = {}
        self._expiry = 0.0
        self._lookups: Batcher[list[str], dict[str, Any]] = Batcher(session, self._look_up)

    def forget(self) -> None:
        self._known = {}

    async def check(self, needs: Iterable[Need]) -> None:
        if time.monotonic() > self._expiry:
            self._known, self._expiry = {}, time.monotonic() + FRESH_FOR
        known = self._known
        doubtful = [
            (need.handler, amounts)
            for need in needs
            if not known.keys() >= (amounts := need.heavy_amounts()).keys()
            or _refusal(need.handler, amounts, known)
        ]
        if doubtful:
            lookup: asyncio.Future[dict[str, Any]] = self._lookups.submit(
                [scope for _, amounts in doubtful for scope in amounts]
            )
            found = await lookup
            known.update(found)
            for handler, amounts in doubtful:
                if refusal := _refusal(handler, amounts, found):
                    raise refusal

    async def _look_up(self, requests: list[list[str]]) -> list[dict[str, Any]]:
        rows = await self._session.dedicated.fetch(FIND, list({key for keys in requests for key in keys}))
        return [{row[0]: row for row in rows}] * len(requests)


def _refusal(
    handler: str, amounts: dict[str, tuple[int, int]], limits: dict[str, Any]
) -> BudgetExceeded | None:
    for key, (cost_units, rate_units) in amounts.items():
        _, budget, rate = limits[key]
        kind, _, name = key.partition(":")
        for setting, limit, needed in (
            ("cost_budget", budget, cost_units),
            ("rate_limit", rate, rate_units),
        ):
            if limit is not None and needed > limit:
                cure = (
                    f"by {handler!r} in {kind} {name!r}, so it could never start. "
                    "Lower its units or raise the limit."
                )
                return BudgetExceeded(f"{kind}_{setting}", limit, needed, cure)
    return None
