"""`queuety erase`."""

from typing import Annotated

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, counted
from queuety_async.cli.inputs import Yes, confirm, read_tags
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import commands
from queuety_async.values.units import parse_duration

cli = commands()


@connected(cli, "erase")
async def erase(
    app: Queuety,
    account: Annotated[str | None, typer.Option(metavar="ACCOUNT", help="Erase this account.")] = None,
    tag: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Erase the work that has all of these tags. Repeatable."),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long to wait for handlers to stop.")
    ] = "60s",
    yes: Yes = False,
) -> Report:
    """Cancel and remove all the work of an account, or with some tags. It can't be undone."""
    tags, limit = read_tags(tag) or None, parse_duration(timeout, "--timeout", allow_zero=True)
    if (account is None) == (tags is None):
        raise Mistake("Give either --account or --tag.")
    if not yes:
        await confirm("erase", "that is stored of the work", {"account": account, "tags": tags})
    try:
        erased = await app.erase(account=account, tags=tags, timeout=limit)
    except TimeoutError as error:
        raise Mistake(str(error)) from error
    return Report(
        erased,
        f"Erased {counted(erased.runs, 'run')} and {counted(erased.jobs, 'job')}, "
        f"and the details of {counted(erased.charges, 'charge')}.",
    )
