"""The commands that queues and groups both have."""

from typing import Annotated, Literal

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, period
from queuety_async.cli.inputs import read_rate
from queuety_async.cli.mistakes import Mistake
from queuety_async.limits.scopes import Scopes
from queuety_async.monitoring import BudgetUsage, Monitor

Name = Annotated[str, typer.Argument(metavar="NAME", help="A name, or a pattern such as 'tenant:*'.")]


def add_limits(cli: typer.Typer, kind: Literal["queue", "group"]) -> None:
    def scopes(app: Queuety) -> Scopes:
        return app.queues if kind == "queue" else app.groups

    async def usage(app: Queuety, name: str) -> BudgetUsage | None:
        return next((each for each in await Monitor(app).budgets(kind) if each.name == name), None)

    async def require(app: Queuety, name: str, what: str, *columns: str) -> None:
        """A misspelt name would otherwise seem to have worked."""
        found = await usage(app, name)
        if not any(getattr(found, column, None) for column in columns):
            raise Mistake(f"The {kind} {name!r} has no {what}. See `queuety {kind} list`.")

    async def changed(app: Queuety, name: str, how: str, *notes: str) -> Report:
        found = await usage(app, name)
        limits = []
        if found and found.budget:
            limits.append(f"a budget of {found.budget}")
        if found and found.rate:
            limits.append(f"a rate of {found.rate} per {period(found.rate_per)}")
        now = f" It has {' and '.join(limits)}." if limits else ""
        return Report(found or {"kind": kind, "name": name}, f"{how} the {kind} {name!r}.{now}", *notes)

    @connected(cli)
    async def set_budget(
        app: Queuety, name: Name, units: Annotated[int, typer.Argument(metavar="UNITS")]
    ) -> Report:
        """Set the most units in use at once, over the declared budget."""
        await scopes(app).set_budget(name, units)
        return await changed(app, name, "Set the budget of")

    @connected(cli)
    async def unset_budget(app: Queuety, name: Name) -> Report:
        """Return to the declared budget."""
        await require(app, name, "budget that was set", "live_budget")
        await scopes(app).set_budget(name, None)
        return await changed(app, name, "Unset the budget of")

    @connected(cli)
    async def remove_budget(app: Queuety, name: Name) -> Report:
        """Remove the set and the declared budget."""
        await require(app, name, "budget of its own", "live_budget", "declared_budget")
        await scopes(app).remove_budget(name)
        return await changed(app, name, "Removed the budget of")

    @connected(cli)
    async def set_rate(
        app: Queuety,
        name: Name,
        rate: Annotated[str, typer.Argument(metavar="RATE", help="Such as 1000/h or 90/10s.")],
    ) -> Report:
        """Set the most units started in a window, over the declared rate."""
        await scopes(app).set_rate(name, read_rate(rate))
        return await changed(app, name, "Set the rate of")

    @connected(cli)
    async def unset_rate(app: Queuety, name: Name) -> Report:
        """Return to the declared rate."""
        await require(app, name, "rate that was set", "live_rate")
        await scopes(app).set_rate(name, None)
        return await changed(app, name, "Unset the rate of")

    @connected(cli)
    async def remove_rate(app: Queuety, name: Name) -> Report:
        """Remove the set and the declared rate."""
        await require(app, name, "rate of its own", "live_rate", "declared_rate")
        await scopes(app).remove_rate(name)
        return await changed(app, name, "Removed the rate of")

    @connected(cli)
    async def pause(app: Queuety, name: Name) -> Report:
        """Start none of its jobs. Those that are running go on."""
        is_known = name.endswith("*") or await usage(app, name) is not None
        await scopes(app).pause(name)
        doubt = () if is_known else ("No running job and no limit has that name, so check its spelling.",)
        return await changed(app, name, "Paused", *doubt)

    @connected(cli)
    async def resume(app: Queuety, name: Name) -> Report:
        """End a pause."""
        was_paused = getattr(await usage(app, name), "is_paused", False)
        await scopes(app).resume(name)
        for each in await Monitor(app).budgets(kind):
            if each.is_pattern and each.is_paused and name.startswith(each.name[:-1]):
                raise Mistake(f"The {kind} {name!r} stays paused by the pattern {each.name!r}. Resume that.")
        if not was_paused:
            raise Mistake(f"The {kind} {name!r} is not paused. See `queuety {kind} list`.")
        return await changed(app, name, "Resumed")
