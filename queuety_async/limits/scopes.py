"""Budgets, rates and pauses, as an app declares them and as an operator sets them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from queuety_async.errors import InvalidDefinition
from queuety_async.limits.ceilings import Ceilings
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.connections import Queries
from queuety_async.store.database import Database, Session
from queuety_async.values import codec
from queuety_async.values.text import brief, checked_name
from queuety_async.values.units import Duration, seconds, whole

ScopeKind = Literal["queue", "group", "handler"]
LimitChange = dict[str, Any]
MOST_RATES = 8


@dataclass(frozen=True, init=False)
class Rate:
    """At most `units` started in any window of `per` seconds."""

    units: int
    per: float

    def __init__(self, units: int, per: Duration = 1) -> None:
        object.__setattr__(self, "units", whole(units, "a Rate's units"))
        object.__setattr__(self, "per", seconds(per, "a Rate's per"))


Rates: TypeAlias = Rate | Sequence[Rate]
"""One rate, or several that all hold."""


def _scope(kind: ScopeKind, name: str) -> LimitChange:
    name = checked_name(name, f"a {kind}'s name")
    is_pattern = kind != "handler" and name.endswith("*")
    if kind != "handler" and "*" in name[:-1]:
        raise InvalidDefinition(f"The {kind} pattern {name!r} may have a star only at its end.")
    return {"scope": f"{kind}:{name[:-1] if is_pattern else name}", "is_pattern": is_pattern}


def budget_change(kind: ScopeKind, name: str, units: int | None, layer: str = "declared") -> LimitChange:
    return _scope(kind, name) | {
        f"{layer}_budget": None if units is None else whole(units, f"the budget of {kind} {name!r}")
    }


def _checked_rates(kind: ScopeKind, name: str, given: object) -> list[Rate]:
    """The shortest window first."""
    rates: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not rates or not all(isinstance(rate, Rate) for rate in rates):
        raise InvalidDefinition(
            f"The rate of {kind} {name!r} must be a Rate, such as Rate(100, per=60), or a list of them, "
            f"not {brief(given)}."
        )
    if len(rates) > MOST_RATES:
        raise InvalidDefinition(f"The {kind} {name!r} has {len(rates)} rates; the limit is {MOST_RATES}.")
    return sorted(set(rates), key=lambda rate: (rate.per, rate.units))


def rate_change(kind: ScopeKind, name: str, rates: Rates | None, layer: str = "declared") -> LimitChange:
    checked = None if rates is None else _checked_rates(kind, name, rates)
    return _scope(kind, name) | {f"{layer}_rates": checked}


def declared(
    kind: ScopeKind, budgets: Mapping[str, int] | None, rates: Mapping[str, Rates] | None
) -> list[LimitChange]:
    for setting, given in (("cost_budgets", budgets), ("rate_limits", rates)):
        if not isinstance(given, Mapping | None):
            raise InvalidDefinition(f"{kind}_{setting} must be a dict by name, not a {type(given).__name__}.")
    return [
        *(
            budget_change(kind, name, whole(units, f"the budget of {kind} {name!r}"))
            for name, units in (budgets or {}).items()
        ),
        *(rate_change(kind, name, _checked_rates(kind, name, rate)) for name, rate in (rates or {}).items()),
    ]


async def write_limits(session: Session, queries: Queries, changes: list[LimitChange]) -> None:
    await queries.fetch("SELECT queuety.set_limits($1::text::jsonb)", codec.dump(changes))
    session.part(Ceilings).forget()


@recorded_in_bodies
class Scopes:
    """`app.queues` or `app.groups`. A name may be a `prefix*` pattern.

    A change holds for every worker once the call returns, and lasts across restarts.
    """

    def __init__(self, db: Database, kind: ScopeKind) -> None:
        self._db = db
        self._kind: ScopeKind = kind

    async def set_budget(self, name: str, units: int | None) -> None:
        """Override the declared budget; `None` returns to it."""
        await self._write(budget_change(self._kind, name, units, "live"))

    async def set_rate(self, name: str, rate: Rates | None) -> None:
        """Override the declared rates with one rate or several; `None` returns to them."""
        await self._write(rate_change(self._kind, name, rate, "live"))

    async def pause(self, name: str) -> None:
        """Start none of its jobs until `resume`. Those that are running go on."""
        await self._write(_scope(self._kind, name) | {"paused_until": "infinity"})

    async def resume(self, name: str) -> None:
        """End a pause made under this same name, by `pause` or by `RetryLater`."""
        await self._write(_scope(self._kind, name) | {"paused_until": None})

    async def remove_budget(self, name: str) -> None:
        """Remove both the set and the declared budget. Opening an app that declares it brings that back."""
        await self._write(
            budget_change(self._kind, name, None) | budget_change(self._kind, name, None, "live")
        )

    async def remove_rate(self, name: str) -> None:
        """Remove both the set and the declared rate. Opening an app that declares it brings that back."""
        await self._write(rate_change(self._kind, name, None) | rate_change(self._kind, name, None, "live"))

    async def _write(self, change: LimitChange) -> None:
        await write_limits(self._db.session, self._db, [change])
