"""Find accounts, and follow one's spend through time."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from queuety_async.spend.accounts import Balance
from queuety_async.spend.allowance import AllowanceRow
from queuety_async.store.database import Database

AccountOrder: TypeAlias = Literal["busiest", "name"]

# An account's total at a moment is in its first reading from then on. If it has none, it has not spent since.
SPENT_SINCE = """
SELECT m.spend - r.spend FROM queuety.account_readings AS r JOIN queuety.meters AS m ON m.id = r.meter_id
WHERE r.meter_id = a.meter_id AND r.at >= {moment} ORDER BY r.at LIMIT 1
"""
LAST_DAY = SPENT_SINCE.format(moment="(SELECT queuety.stable_now() - interval '1 day')")
# A balance takes longer to work out than the order does, so only those of one page are.
FIND_ACCOUNTS = f"""
SELECT name AS account, last_day, b.* FROM (
    SELECT name, coalesce(({LAST_DAY}), 0) AS last_day FROM (
        SELECT name, meter_id FROM queuety.accounts
        UNION ALL
        SELECT DISTINCT name, NULL::bigint FROM queuety.allowances AS own
        WHERE NOT is_pattern AND NOT EXISTS (SELECT FROM queuety.accounts WHERE name = own.name)
    ) AS a WHERE queuety.has_text(lower($1), name) ORDER BY {{order}} OFFSET $2 LIMIT $3
) AS found, queuety.balance_of(name, (SELECT queuety.stable_now())) AS b ORDER BY {{order}}
"""
ORDERS = {"busiest": "name = $1 DESC, last_day DESC, name", "name": "name"}
SPENT_SINCE_EACH = f"""
SELECT coalesce((
    SELECT ({SPENT_SINCE.format(moment="moment")}) FROM queuety.accounts AS a WHERE name = $1), 0)
FROM unnest($2::timestamptz[]) WITH ORDINALITY AS moments (moment, place) ORDER BY place
"""


class FoundAccount(msgspec.Struct, frozen=True):
    balance: Balance
    last_day: int
    """What it has spent in the last 24 hours."""


async def find_accounts(
    db: Database, search: str | None, order: AccountOrder, *, skip: int, limit: int
) -> list[FoundAccount]:
    """The accounts whose name contains `search`, in either case."""
    found = []
    for row in await db.fetch(FIND_ACCOUNTS.format(order=ORDERS[order]), search, skip, limit):
        fields = dict(row)
        found.append(FoundAccount(last_day=fields.pop("last_day"), balance=Balance(**fields)))
    return found


async def allowances_under(db: Database, name: str) -> list[AllowanceRow]:
    """The declared and the set allowance of this very name or pattern, as far as it has them."""
    return await _allowances(db, "is_pattern = $1 AND name = $2", name.endswith("*"), name.removesuffix("*"))


async def pattern_allowances(db: Database) -> list[AllowanceRow]:
    return await _allowances(db, "is_pattern")


async def _allowances(db: Database, condition: str, *arguments: object) -> list[AllowanceRow]:
    sql = f"SELECT * FROM queuety.allowances WHERE {condition} ORDER BY name, is_declared"
    return [AllowanceRow(**row) for row in await db.fetch(sql, *arguments)]


async def period_start(db: Database, balance: Balance) -> datetime | None:
    sql = "SELECT queuety.period_start($1, $2, queuety.now())"
    start: datetime | None = (await db.fetch(sql, balance.per, balance.timezone))[0][0]
    return start


async def spent_since(db: Database, account: str, moments: Sequence[datetime]) -> list[int]:
    """What an account has spent since each moment, which is a quarter of an hour in the last 35 days."""
    return [spent for (spent,) in await db.fetch(SPENT_SINCE_EACH, account, moments)]
