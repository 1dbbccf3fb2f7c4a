"""`queuety account`."""

import sys
from typing import Annotated, Any

import typer

from queuety_async.app import Queuety
from queuety_async.cli.commands.spend import Since, Until, read_moment
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, fields, reported, table
from queuety_async.cli.inputs import Key, Limit, Search, id_option, read_tags
from queuety_async.cli.typers import group
from queuety_async.monitoring import Monitor
from queuety_async.monitoring.accounts import find_accounts
from queuety_async.monitoring.ledger import LedgerFilter
from queuety_async.monitoring.ledger_csv import ledger_csv
from queuety_async.operations import accounts as operations
from queuety_async.spend.accounts import Balance
from queuety_async.spend.allowance import Allowance, read_allowances
from queuety_async.values.tags import checked_account

cli = group()

Account = Annotated[str, typer.Argument(metavar="ACCOUNT")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="An account, or a pattern such as 'tenant:*'.")]
Amount = Annotated[int, typer.Argument(metavar="AMOUNT")]


@connected(cli, "list")
async def list_accounts(
    app: Queuety,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Only those whose name starts so.")] = "",
    after: Annotated[str, typer.Option(metavar="ACCOUNT", help="Only those after it: the next page.")] = "",
    limit: Limit = 50,
) -> Report:
    """List the accounts, with their balances in the present period."""
    balances = await app.accounts.list(prefix=prefix.removesuffix("*"), after=after, limit=limit)
    rows = (
        (each.account, each.spent, each.unsettled, each.limit, each.remaining, each.per, each.resets_at)
        for each in balances
    )
    headers = ("Account", "Spent", "Unsettled", "Limit", "Remaining", "Per", "Resets")
    more = [f"For more, add --after {balances[-1].account!r}."] if len(balances) == limit else []
    return Report(balances, table(headers, rows, "No accounts.", spare=("Per", "Unsettled")), *more)


@connected(cli)
async def busiest(app: Queuety, search: Search = None, limit: Limit = 50) -> Report:
    """List the accounts that have spent most in the last 24 hours."""
    found = await find_accounts(app.db, search and checked_account(search), "busiest", skip=0, limit=limit)
    rows = (
        (each.balance.account, each.last_day, each.balance.spent, each.balance.remaining) for each in found
    )
    return Report(found, table(("Account", "Last 24h", "Spent", "Remaining"), rows, "No accounts."))


@connected(cli)
async def show(app: Queuety, account: Account) -> Report:
    """Show one account's balance."""
    return _shown(await app.accounts.balance(account))


@connected(cli)
async def allowances(app: Queuety) -> Report:
    """List the allowances that apps declare, and those that were set."""
    found = await read_allowances(app.db)
    rows = (
        (
            each.given_name,
            each.amount,
            each.per,
            each.per and each.timezone,
            "declared" if each.is_declared else "set",
        )
        for each in found
    )
    return Report(found, table(("Name", "Amount", "Per", "Time zone", "From"), rows, "No allowances."))


@connected(cli)
async def set_allowance(
    app: Queuety,
    name: Name,
    amount: Amount,
    per: Annotated[
        str, typer.Option(metavar="PERIOD", help="day, week, month, or ever for one that never resets.")
    ],
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="The one whose calendar periods follow.")
    ] = "UTC",
) -> Report:
    """Set the most that an account may spend in a period, over the declared allowance."""
    period: Any = None if per.strip().lower() in ("ever", "none") else per
    return reported(await operations.set_allowance(app, name, Allowance(amount, period, timezone)))


@connected(cli)
async def unset_allowance(app: Queuety, name: Name) -> Report:
    """Return to the declared allowance."""
    return reported(await operations.unset_allowance(app, name))


@connected(cli)
async def remove_allowance(app: Queuety, name: Name) -> Report:
    """Remove the set and the declared allowance."""
    return reported(await operations.remove_allowance(app, name))


@connected(cli)
async def credit(app: Queuety, account: Account, amount: Amount, key: Key = None) -> Report:
    """Raise an account's limit for the present period, or for good if its allowance has no period."""
    result = await operations.credit(app, account, amount, key)
    return _shown(result.subject, *filter(None, (result.text, result.warning)))


@connected(cli)
async def charges(
    app: Queuety,
    account: Annotated[str | None, typer.Argument(metavar="[ACCOUNT]", show_default=False)] = None,
    run: Annotated[int | None, id_option("--run", "Only those of this run and of the runs below it.")] = None,
    job: Annotated[int | None, id_option("--job", "Only those of this job.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only those with it.")] = None,
    unsettled: Annotated[bool, typer.Option("--unsettled", help="Only those that are not settled.")] = False,
    since: Since = None,
    until: Until = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all of them, as CSV.")] = False,
    limit: Limit = 50,
) -> Report:
    """List single charges, newest first."""
    now = await Monitor(app).now()
    matching = LedgerFilter(
        app.db,
        account=account and checked_account(account),
        job_id=job,
        since=read_moment(since, "--since", "UTC", now),
        until=read_moment(until, "--until", "UTC", now),
        labels=read_tags(label),
        only_unsettled=unsettled,
    )
    if run is not None:
        matching = await matching.of_tree(run)
    if as_csv:
        async for piece in ledger_csv(matching):
            sys.stdout.buffer.write(piece.encode())
        raise typer.Exit
    found, start = await matching.page(limit)
    while start is not None and len(found) < limit:
        older, start = await matching.page(limit - len(found), start)
        found += older
    rows = (
        (
            each.at,
            each.account,
            each.amount,
            each.is_settled,
            each.job_id,
            each.workflow_id,
            each.labels or None,
        )
        for each in found
    )
    headers = "Time", "Account", "Amount", "Settled", "Job", "Run", "Labels"
    return Report(found, table(headers, rows, "No charges.", spare=("Job", "Run")))


def _shown(balance: Balance, *notes: str) -> Report:
    shown = {
        "Account": balance.account,
        "Spent": balance.spent,
        "Unsettled": balance.unsettled,
        "Limit": "none" if balance.limit is None else balance.limit,
        "Remaining": balance.remaining,
        "Allowance": balance.allowance,
        "Credit": balance.credit or None,
        "Per": balance.per and f"{balance.per} ({balance.timezone})",
        "Resets": balance.resets_at,
    }
    return Report(balance, *notes, fields(shown))
