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
SELECT key, budget, rate FROM generate_series(1, cardinality($1::text[]), 50) AS k,
    unnest(queuety.find_limits(($1::text[])[k : k + 49], queuety.now()))
"""


class Need(NamedTuple):
    handler: str
    queue: str
    group: str | None
    cost_units: int
    rate_units: int

    def scopes(self) -> list[str]:
        group = [] if self.group is None else [f"group:{self.group}"]
        return [*group, f"queue:{self.queue}", f"handler:{self.handler}"]


class Ceilings:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[str, Any] = {}
        self._expiry = 0.0
        self._lookups: Batcher[list[str], dict[str, Any]] = Batcher(session, self._look_up)

    def forget(self) -> None:
        self._known = {}

    async def check(self, needs: Iterable[Need]) -> None:
        # No limit is below 1.
        heavy = {need for need in needs if need.cost_units > 1 or need.rate_units > 1}
        if time.monotonic() > self._expiry:
            self._known, self._expiry = {}, time.monotonic() + FRESH_FOR
        known = self._known
        doubtful = [need for need in heavy if not known.keys() >= {*need.scopes()} or _refusal(need, known)]
        if doubtful:
            lookup: asyncio.Future[dict[str, Any]] = self._lookups.submit(
                [key for need in doubtful for key in need.scopes()]
            )
            found = await lookup
            known.update(found)
            for need in doubtful:
                if refusal := _refusal(need, found):
                    raise refusal

    async def _look_up(self, requests: list[list[str]]) -> list[dict[str, Any]]:
        rows = await self._session.dedicated.fetch(FIND, list({key for keys in requests for key in keys}))
        return [{row[0]: row for row in rows}] * len(requests)


def _refusal(need: Need, limits: dict[str, Any]) -> BudgetExceeded | None:
    for key in need.scopes():
        _, budget, rate = limits[key]
        kind, _, name = key.partition(":")
        for setting, limit, needed in (
            ("cost_budget", budget, need.cost_units),
            ("rate_limit", rate, need.rate_units),
        ):
            if limit is not None and needed > limit:
                cure = (
                    f"by {need.handler!r} in {kind} {name!r}, so it could never start. "
                    "Lower its units or raise the limit."
                )
                return BudgetExceeded(f"{kind}_{setting}", limit, needed, cure)
    return None
