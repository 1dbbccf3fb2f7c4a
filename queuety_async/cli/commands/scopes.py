"""The commands that queues and groups both have."""

from typing import Annotated, Literal

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, reported
from queuety_async.operations.scopes import Scope, read_rate

Name = Annotated[str, typer.Argument(metavar="NAME", help="A name, or a pattern such as 'tenant:*'.")]


def add_limits(cli: typer.Typer, kind: Literal["queue", "group"]) -> None:
    @connected(cli)
    async def set_budget(
        app: Queuety, name: Name, units: Annotated[int, typer.Argument(metavar="UNITS")]
    ) -> Report:
        """Set the most units in use at once, over the declared budget."""
        return reported(await Scope(app, kind, name).set_budget(units))

    @connected(cli)
    async def unset_budget(app: Queuety, name: Name) -> Report:
        """Return to the declared budget."""
        return reported(await Scope(app, kind, name).unset_budget())

    @connected(cli)
    async def remove_budget(app: Queuety, name: Name) -> Report:
        """Remove the set and the declared budget."""
        return reported(await Scope(app, kind, name).remove_budget())

    @connected(cli)
    async def set_rate(
        app: Queuety,
        name: Name,
        rates: Annotated[list[str], typer.Argument(metavar="RATE...", help="Such as 1000/h or 90/10s.")],
    ) -> Report:
        """Set the most units started in each window, over all the declared rates."""
        return reported(await Scope(app, kind, name).set_rates([read_rate(rate) for rate in rates]))

    @connected(cli)
    async def unset_rate(app: Queuety, name: Name) -> Report:
        """Return to the declared rate."""
        return reported(await Scope(app, kind, name).unset_rate())

    @connected(cli)
    async def remove_rate(app: Queuety, name: Name) -> Report:
        """Remove the set and the declared rate."""
        return reported(await Scope(app, kind, name).remove_rate())

    @connected(cli)
    async def pause(app: Queuety, name: Name) -> Report:
        """Start none of its jobs. Those that are running go on."""
        return reported(await Scope(app, kind, name).pause())

    @connected(cli)
    async def resume(app: Queuety, name: Name) -> Report:
        """End a pause."""
        return reported(await Scope(app, kind, name).resume())
