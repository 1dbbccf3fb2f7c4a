"""How much an account may spend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import asyncpg
import msgspec

from queuety_async.errors import InvalidDefinition
from queuety_async.store.connections import Queries
from queuety_async.store.database import Database
from queuety_async.values import codec
from queuety_async.values.text import brief, checked_name
from queuety_async.values.time_zones import checked_zone
from queuety_async.values.units import whole

Period: TypeAlias = Literal["day", "week", "month"]
PERIODS: tuple[Period, ...] = get_args(Period)
# These zones have summer time, but PostgreSQL reads their names as abbreviations of fixed offsets.
AMBIGUOUS_ZONES = ("CET", "EET", "MET", "WET")


@dataclass(frozen=True, init=False)
class Allowance:
    """At most `amount` of spend in each calendar period, or in all if `per` is `None`.

    Periods begin at midnight in `timezone`, and weeks on Monday.
    """

    amount: int
    per: Period | None
    timezone: str

    def __init__(self, amount: int, per: Period | None = None, timezone: str = "UTC") -> None:
        period = per.strip().lower() if isinstance(per, str) else per
        if period is not None and period not in PERIODS:
            raise InvalidDefinition(
                f"An Allowance's per must be 'day', 'week', 'month' or None, not {brief(per)}."
            )
        zone = checked_zone(timezone, "An Allowance")
        if zone in AMBIGUOUS_ZONES:
            raise InvalidDefinition(
                f"An Allowance's time zone {zone!r} may or may not mean summer time. "
                "Use a name such as Europe/Warsaw."
            )
        object.__setattr__(self, "amount", whole(amount, "an Allowance's amount", minimum=0))
        object.__setattr__(self, "per", period)
        object.__setattr__(self, "timezone", zone)


class AllowanceRow(msgspec.Struct):
    """A row of `queuety.allowances`. One with no amount stands for the row's removal."""

    name: str
    is_pattern: bool
    is_declared: bool
    amount: int | None = None
    per: Period | None = None
    timezone: str | None = None

    @property
    def given_name(self) -> str:
        return f"{self.name}*" if self.is_pattern else self.name


def allowance_row(name: str, allowance: Allowance | None, *, is_declared: bool) -> AllowanceRow:
    name = checked_name(name, "an account's name")
    if "*" in name[:-1]:
        raise InvalidDefinition(f"The account pattern {name!r} may have a star only at its end.")
    row = AllowanceRow(name.removesuffix("*"), name.endswith("*"), is_declared)
    if allowance is not None:
        _check(name, allowance)
        row.amount, row.per, row.timezone = allowance.amount, allowance.per, allowance.timezone
    return row


def declared_allowances(allowances: Mapping[str, Allowance] | None) -> list[AllowanceRow]:
    if not isinstance(allowances, Mapping | None):
        raise InvalidDefinition(f"allowances must be a dict by name, not a {type(allowances).__name__}.")
    return [
        allowance_row(name, _check(name, each), is_declared=True) for name, each in (allowances or {}).items()
    ]


def _check(name: object, allowance: object) -> Allowance:
    if not isinstance(allowance, Allowance):
        raise InvalidDefinition(
            f"The allowance of {name!r} must be an Allowance, such as Allowance(1000, per='month'), "
            f"not {brief(allowance)}."
        )
    return allowance


async def write_allowances(queries: Queries, rows: list[AllowanceRow]) -> None:
    if rows:
        try:
            await queries.fetch("SELECT queuety.set_allowances($1::text::jsonb)", codec.dump(rows))
        except asyncpg.InvalidParameterValueError as error:
            raise InvalidDefinition(f"PostgreSQL doesn't know an allowance's time zone: {error}") from error


async def read_allowances(db: Database) -> list[AllowanceRow]:
    rows = await db.fetch("SELECT * FROM queuety.allowances ORDER BY name, is_pattern, is_declared")
    return [AllowanceRow(**row) for row in rows]
