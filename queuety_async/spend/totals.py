"""Sum the ledger for `queuety spend`, and the balances for metrics."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec

from queuety_async.errors import InvalidDefinition
from queuety_async.store.database import Database
from queuety_async.values import codec
from queuety_async.values.tags import checked_tags
from queuety_async.values.text import brief, checked_name

GROUPINGS = {
    "account": "account",
    "day": "to_char(at AT TIME ZONE {zone}, 'YYYY-MM-DD')",
    "month": "to_char(at AT TIME ZONE {zone}, 'YYYY-MM')",
    "run": "root_id::text",
}
BY_NAME = {"label": "labels", "tag": "tags"}
SUM_BALANCES = """
SELECT coalesce(allowance_name, account) AS name, sum(spent)::float8 AS spent,
    sum(unsettled)::float8 AS unsettled, count(*) FILTER (WHERE remaining = 0) AS exhausted,
    coalesce(max(CASE WHEN "limit" = 0 THEN 1 ELSE spent::float8 / "limit" END), 0) AS fullness
FROM queuety.account_status GROUP BY 1 ORDER BY bool_or(allowance_name IS NULL), 1
"""


class BalanceSum(msgspec.Struct, frozen=True):
    """The accounts that share an allowance's name or pattern, or one account that has no allowance."""

    name: str
    spent: float
    unsettled: float
    exhausted: int
    fullness: float


class Total(msgspec.Struct, frozen=True):
    by: dict[str, str | None]
    spent: int
    unsettled: int
    charges: int


async def sum_balances(db: Database) -> list[BalanceSum]:
    """Those with an allowance come first."""
    return [BalanceSum(**row) for row in await db.fetch(SUM_BALANCES)]


async def sum_ledger(
    db: Database,
    by: Sequence[str],
    *,
    account: str | None,
    tags: Mapping[str, str],
    since: datetime | None,
    until: datetime | None,
    zone: str,
) -> list[Total]:
    """One total for each combination of `by`. `account` may be a pattern. Days and months follow `zone`."""
    arguments: list[object] = []

    def bound(value: object) -> str:
        arguments.append(value)
        return f"${len(arguments)}"

    keys = []
    for grouping in by:
        kind, _, name = grouping.partition(":")
        if name and kind in BY_NAME:
            keys.append(f"{BY_NAME[kind]} ->> {bound(checked_name(name, 'a name in --by'))}::text")
        elif grouping in GROUPINGS:
            key = GROUPINGS[grouping]
            keys.append(key.format(zone=f"{bound(zone)}::text") if "{zone}" in key else key)
        else:
            raise InvalidDefinition(
                f"Spend is summed by {', '.join(GROUPINGS)}, label:NAME or tag:NAME, "
                f"not by {brief(grouping)}."
            )
    conditions = ["true"]
    if account is not None:
        name = bound(checked_name(account, "an account's name").removesuffix("*"))
        conditions.append(f"starts_with(account, {name})" if account.endswith("*") else f"account = {name}")
    if tags:
        conditions.append(f"tags @> {bound(codec.dump(checked_tags(tags)))}::text::jsonb")
    if since is not None:
        conditions.append(f"at >= {bound(since)}")
    if until is not None:
        conditions.append(f"at < {bound(until)}")
    rows = await db.fetch(
        f"""
        SELECT ARRAY[{", ".join(f'({key}) COLLATE "C"' for key in keys)}]::text[], sum(amount),
            coalesce(sum(amount) FILTER (WHERE NOT is_settled), 0), count(*)
        FROM queuety.spend_ledger WHERE {" AND ".join(conditions)} GROUP BY 1 ORDER BY 1
        """,
        *arguments,
    )
    return [
        Total(dict(zip(by, values, strict=True)), int(spent), int(unsettled), charges)
        for values, spent, unsettled, charges in rows
    ]
