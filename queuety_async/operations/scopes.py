"""Set the budgets, rates and pauses of queues and groups."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, UnsetType

from queuety_async.app import Queuety
from queuety_async.errors import InvalidPayload, InvalidTransition
from queuety_async.limits.scopes import Rate
from queuety_async.monitoring import BudgetUsage, Monitor
from queuety_async.operations.result import ActionResult, refuse_if_changed, spelling_warning
from queuety_async.values.text import brief
from queuety_async.values.units import parse_duration


def read_rate(text: str) -> Rate:
    """`1000/1h`, `1000/h`, `90000 per minute` or `5/500ms`."""
    found = re.fullmatch(r"([0-9][0-9_]{0,24}(?<!_))\s*(?:/|per\s)\s*(.+)", text.strip().lower())
    if not found:
        raise InvalidPayload(
            f"A rate is whole units per duration, such as 100/s or 90000/10m, not {brief(text)}."
        )
    per = f"1 {found[2]}" if found[2][0].isalpha() else found[2]
    return Rate(int(found[1].replace("_", "")), per=parse_duration(per, "The rate's duration"))


class Scope:
    """One queue or group, or a pattern of them."""

    def __init__(self, app: Queuety, kind: Literal["queue", "group"], name: str) -> None:
        self._scopes = app.queues if kind == "queue" else app.groups
        self._monitor = Monitor(app)
        self._kind = kind
        self._name = name
        self._title = f"{kind} {name!r}"

    async def set_budget(
        self, units: int, *, seen: int | UnsetType | None = UNSET
    ) -> ActionResult[BudgetUsage]:
        """`seen` is the budget that was in force."""
        if (budget := (await self._usage()).budget) != units:
            self._refuse_if_budget_changed(seen, budget)
        await self._scopes.set_budget(self._name, units)
        return await self._changed("Set the budget of", await self._doubt())

    async def unset_budget(self, *, seen: int | UnsetType | None = UNSET) -> ActionResult[BudgetUsage]:
        usage = await self._usage()
        self._require(usage.live_budget, "budget that was set")
        self._refuse_if_budget_changed(seen, usage.budget)
        await self._scopes.set_budget(self._name, None)
        return await self._changed("Unset the budget of")

    async def remove_budget(self) -> ActionResult[BudgetUsage]:
        usage = await self._usage()
        self._require(usage.live_budget or usage.declared_budget, "budget of its own")
        await self._scopes.remove_budget(self._name)
        return await self._changed("Removed the budget of")

    async def set_rates(
        self, rates: Sequence[Rate], *, seen: str | UnsetType = UNSET
    ) -> ActionResult[BudgetUsage]:
        """These take the place of all its rates, so it warns if fewer windows are left."""
        before = await self._usage()
        self._refuse_if_rates_changed(seen, before)
        await self._scopes.set_rate(self._name, list(rates))
        if len(before.rates or ()) > len(rates):
            warning = f"It had {before.rates_in_words}. To keep several windows, give them all."
            return await self._changed("Set the rate of", warning)
        return await self._changed("Set the rate of", None if before.rates else await self._doubt())

    async def unset_rate(self, *, seen: str | UnsetType = UNSET) -> ActionResult[BudgetUsage]:
        """`seen` is the rates that were in force, in words."""
        usage = await self._usage()
        self._require(usage.live_rate, "rate that was set")
        self._refuse_if_rates_changed(seen, usage)
        await self._scopes.set_rate(self._name, None)
        return await self._changed("Unset the rate of")

    async def remove_rate(self) -> ActionResult[BudgetUsage]:
        usage = await self._usage()
        self._require(usage.live_rate or usage.declared_rate, "rate of its own")
        await self._scopes.remove_rate(self._name)
        return await self._changed("Removed the rate of")

    async def pause(self) -> ActionResult[BudgetUsage]:
        await self._scopes.pause(self._name)
        return await self._changed("Paused", await self._doubt())

    async def resume(self) -> ActionResult[BudgetUsage]:
        if not (await self._usage()).is_paused:
            raise InvalidTransition(f"The {self._title} is not paused.")
        await self._scopes.resume(self._name)
        for pattern in await self._patterns():
            if pattern.is_paused:
                raise InvalidTransition(
                    f"The {self._title} stays paused by the pattern {pattern.name!r}. Resume that."
                )
        return await self._changed("Resumed")

    async def _usage(self) -> BudgetUsage:
        return await self._monitor.budget(self._kind, self._name)

    async def _patterns(self) -> list[BudgetUsage]:
        """The patterns that cover this name, other than itself."""
        return [
            each
            for each in await self._monitor.budgets(self._kind, search="*")
            if each.name != self._name and self._name.startswith(each.name.removesuffix("*"))
        ]

    def _require(self, limit: object, what: str) -> None:
        """A misspelt name would otherwise seem to have worked."""
        if not limit:
            raise InvalidTransition(f"The {self._title} has no {what}.")

    def _refuse_if_budget_changed(self, seen: object, budget: int | None) -> None:
        now = "been removed" if budget is None else f"changed to {budget:,}"
        refuse_if_changed(seen, budget, f"The budget of the {self._title} has {now}")

    def _refuse_if_rates_changed(self, seen: object, usage: BudgetUsage) -> None:
        now = f"changed to {usage.rates_in_words}" if usage.rates else "been removed"
        refuse_if_changed(seen, usage.rates_in_words, f"The rate of the {self._title} has {now}")

    async def _doubt(self) -> str | None:
        """A warning if nothing suggests that any work has this name."""
        stem = self._name.removesuffix("*")
        names = await self._monitor.names_in_use(self._kind, stem)
        is_used = any(name.startswith(stem) for name in names) if stem != self._name else stem in names
        if is_used or await self._patterns():
            return None
        return spelling_warning(f"No handler, job or declared limit has the {self._title}", names)

    async def _changed(self, how: str, warning: str | None = None) -> ActionResult[BudgetUsage]:
        usage = await self._usage()
        limits = []
        if usage.budget:
            limits.append(f"a budget of {usage.budget}")
        if usage.rate:
            limits.append(f"a rate of {usage.rates_in_words}")
        return ActionResult(
            usage, f"{how} the {self._title}. It has {' and '.join(limits) or 'no limit'}.", warning
        )
