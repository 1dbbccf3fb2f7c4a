"""Read single charges, and sum the latest of them. No reading grows slower with the ledger."""

from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from typing import Self

import msgspec

from queuety_async.store.database import Database
from queuety_async.values import codec

WINDOW = 20_000
"""How many charges one reading looks at."""
MOST_SHARES = 12

# Indexes serve the conditions inside the limit. Those outside it are checked row by row.
WINDOWED = """
SELECT * FROM (
    SELECT * FROM queuety.spend_ledger WHERE {indexed} ORDER BY at DESC, id DESC LIMIT {window}
) AS latest WHERE {others}
"""
COLUMNS = "id, at, account, amount, is_settled, labels::text, tags::text, job_id, workflow_id, root_id"
# OFFSET 0 keeps each step a lookup by parent, where the planner might read all runs for a join.
TREE_IDS = """
WITH RECURSIVE below AS (
    SELECT id FROM queuety.runs WHERE id = $1
    UNION ALL SELECT child.id
    FROM below, LATERAL (SELECT id FROM queuety.runs WHERE parent_id = below.id OFFSET 0) AS child
) SELECT array_agg(id) FROM below
"""
# A label with few values, such as the model, says more than one with many, such as a count of tokens.
LABEL_NAMES = """
SELECT key FROM (SELECT labels FROM ({charges}) AS found LIMIT 500) AS sample, jsonb_each_text(labels)
GROUP BY key ORDER BY count(DISTINCT value), key LIMIT 8
"""
SHARES = f"""
SELECT * FROM (
    SELECT GROUPING(label) = 0 AS is_label, GROUPING(run) = 0 AS is_run,
        coalesce(label, run::text) AS key, coalesce(sum(amount), 0) AS spent,
        coalesce(sum(amount) FILTER (WHERE NOT is_settled), 0) AS unsettled, count(*) AS charges,
        row_number() OVER (PARTITION BY GROUPING(label, run) ORDER BY sum(amount) DESC, label, run) AS place
    FROM (
        SELECT labels ->> {{label}}::text AS label, {{run}} AS run, amount, is_settled
        FROM ({{charges}}) AS found
    ) AS keyed
    GROUP BY GROUPING SETS ((label), (run), ())
) AS sums WHERE place <= {MOST_SHARES} ORDER BY place
"""


class LedgerRow(msgspec.Struct, frozen=True):
    """A row of the view `spend_ledger`."""

    id: int
    at: datetime
    account: str | None
    amount: int
    is_settled: bool
    labels: dict[str, str]
    tags: dict[str, str]
    job_id: int | None
    workflow_id: int | None
    root_id: int | None


class SpendShare(msgspec.Struct, frozen=True):
    """The charges that have one value of a label, or one run. `key` is `None` for those that have none."""

    key: str | None
    spent: int
    unsettled: int
    charges: int


class Breakdown(msgspec.Struct, frozen=True):
    """The largest shares of some charges. If `is_capped`, only the newest `WINDOW` were looked at."""

    whole: SpendShare
    label: str | None
    label_names: list[str]
    by_label: list[SpendShare]
    by_run: list[SpendShare]
    is_capped: bool


class LedgerFilter(msgspec.Struct, frozen=True):
    """The charges that match every field that is given."""

    db: Database
    account: str | None = None
    run_ids: Sequence[int] | None = None
    root_id: int | None = None
    job_id: int | None = None
    since: datetime | None = None
    until: datetime | None = None
    labels: Mapping[str, str] | None = None
    only_unsettled: bool = False

    async def of_tree(self, run_id: int) -> Self:
        """Those of a run and of all below it. A run that has been purged is found only as its tree's root."""
        [(ids,)] = await self.db.fetch(TREE_IDS, run_id)
        return msgspec.structs.replace(self, run_ids=ids, root_id=None if ids else run_id)

    async def page(self, limit: int, start: int | None = None) -> tuple[list[LedgerRow], int | None]:
        """The newest charges from the one with the id `start` back, and the `start` of the next page.

        A page may be short, or empty, and still have a next one, because it ends with its window.
        """
        sql, arguments = self._select(start)
        rows = await self.db.fetch(f"SELECT {COLUMNS} FROM ({sql}) AS found LIMIT {limit + 1}", *arguments)
        charges = [
            LedgerRow(
                **dict(
                    row, labels=codec.decode(row["labels"] or "{}"), tags=codec.decode(row["tags"] or "{}")
                )
            )
            for row in rows
        ]
        if len(charges) > limit:
            return charges[:limit], charges[limit].id
        return charges, await self._first_past_window(start)

    async def pages(self) -> AsyncIterator[list[LedgerRow]]:
        """All of them, the newest first."""
        charges, start = await self.page(2000)
        yield charges
        while start is not None:
            charges, start = await self.page(2000, start)
            yield charges

    async def breakdown(self, label: str | None = None) -> Breakdown:
        """Sum them by a label, by default the one with the fewest values, and by run."""
        sql, arguments = self._select(None)
        names = [name for (name,) in await self.db.fetch(LABEL_NAMES.format(charges=sql), *arguments)]
        label = label or next(iter(names), None)
        run = "root_id" if self.run_ids is None and self.root_id is None else "workflow_id"
        rows = await self.db.fetch(
            SHARES.format(charges=sql, label=f"${len(arguments) + 1}", run=run), *arguments, label
        )

        def shares(*, is_label: bool = False, is_run: bool = False) -> list[SpendShare]:
            return [
                SpendShare(row["key"], int(row["spent"]), int(row["unsettled"]), row["charges"])
                for row in rows
                if (row["is_label"], row["is_run"]) == (is_label, is_run)
            ]

        is_capped = await self._first_past_window(None) is not None
        return Breakdown(shares()[0], label, names, shares(is_label=True), shares(is_run=True), is_capped)

    async def _first_past_window(self, start: int | None) -> int | None:
        whole = msgspec.structs.replace(self, root_id=None, labels=None, only_unsettled=False)
        sql, arguments = whole._select(start, WINDOW + 1)
        rows = await self.db.fetch(f"SELECT id FROM ({sql}) AS found OFFSET {WINDOW}", *arguments)
        return next((id for (id,) in rows), None)

    def _select(self, start: int | None, window: int | None = None) -> tuple[str, list[object]]:
        arguments: list[object] = []

        def where(conditions: Mapping[str, object]) -> str:
            given = ["true"]
            for condition, value in conditions.items():
                if value is not None:
                    arguments.append(value)
                    given.append(condition.format(f"${len(arguments)}"))
            return " AND ".join(given)

        start_at = "(SELECT at FROM queuety.spend_ledger WHERE id = {0})"
        indexed = where(
            {
                "account = {}": self.account,
                "workflow_id = ANY ({})": self.run_ids,
                "job_id = {}": self.job_id,
                "at >= {}": self.since,
                "at < {}": self.until,
                f"at <= {start_at} AND (at < {start_at} OR id <= {{0}})": start,
            }
        )
        others = where(
            {
                "root_id = {}": self.root_id,
                "labels @> {}::text::jsonb": codec.dump(self.labels) if self.labels else None,
                "is_settled = {}": False if self.only_unsettled else None,
            }
        )
        return WINDOWED.format(indexed=indexed, others=others, window=window or WINDOW), arguments
