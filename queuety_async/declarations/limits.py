"""Budgets, rates and allowances as declarations, and which of several is the tightest."""

from functools import partial

from queuety_async.declarations.decide import Value
from queuety_async.declarations.declarations import Declarations, Kind
from queuety_async.limits.scopes import LimitChange, write_limits
from queuety_async.spend.allowance import AllowanceRow, write_allowances
from queuety_async.store.connections import SchemaConnection
from queuety_async.store.database import Session

DAYS_IN = {"day": 1, "week": 7, "month": 30, None: float("inf")}


async def _write_limits(session: Session, connection: SchemaConnection, changes: dict[str, Value]) -> None:
    await write_limits(session, connection, list(changes.values()))


async def _write_allowances(_: Session, connection: SchemaConnection, rows: dict[str, Value]) -> None:
    await write_allowances(connection, [AllowanceRow(**row) for row in rows.values()])


def _all_rates(changes: list[LimitChange]) -> LimitChange:
    """Neither of two rates with different windows is the tighter one, so both hold."""
    rates = sorted((rate["per"], rate["units"]) for change in changes for rate in change["declared_rates"])
    lowest = dict(reversed(rates))
    return changes[0] | {"declared_rates": [{"units": lowest[per], "per": per} for per in sorted(lowest)]}


def _daily_amount(row: Value) -> tuple[float, int, str]:
    """An account has one allowance. The rest of the key only makes the choice between equals a steady one."""
    return row["amount"] / DAYS_IN[row["per"]], row["amount"], row["timezone"]


BUDGET = Kind("budget", _write_limits, partial(min, key=lambda change: change["declared_budget"]))
RATE = Kind("rate", _write_limits, _all_rates)
ALLOWANCE = Kind("allowance", _write_allowances, partial(min, key=_daily_amount))


def declare_limit(declarations: Declarations, change: LimitChange) -> None:
    name = change["scope"] + ("*" if change["is_pattern"] else "")
    declarations.add(BUDGET if "declared_budget" in change else RATE, name, lambda: change)


def declare_allowance(declarations: Declarations, row: AllowanceRow) -> None:
    declarations.add(ALLOWANCE, row.given_name, lambda: row)
