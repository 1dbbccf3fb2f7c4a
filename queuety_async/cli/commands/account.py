"""`queuety account`."""

from typing import Annotated, Any

import typer

from queuety_async.app import Queuety
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, fields, table
from queuety_async.cli.inputs import Key, Limit
from queuety_async.cli.mistakes import Mistake
from queuety_async.cli.typers import group
from queuety_async.spend.accounts import Balance
from queuety_async.spend.allowance import Allowance, AllowanceRow, read_allowances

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
    allowance = Allowance(amount, period, timezone)
    await app.accounts.set_allowance(name, allowance)
    how_often = "in all" if allowance.per is None else f"per {allowance.per} ({allowance.timezone})"
    return Report(allowance, f"Set the allowance of {name!r} to {allowance.amount} {how_often}.")


@connected(cli)
async def unset_allowance(app: Queuety, name: Name) -> Report:
    """Return to the declared allowance."""
    if all(each.is_declared for each in await _stored(app, name)):
        raise Mistake(f"{name!r} has no allowance that was set. See `queuety account allowances`.")
    await app.accounts.set_allowance(name, None)
    return Report({"unset": name}, f"Unset the allowance of {name!r}.")


@connected(cli)
async def remove_allowance(app: Queuety, name: Name) -> Report:
    """Remove the set and the declared allowance."""
    if not await _stored(app, name):
        raise Mistake(f"{name!r} has no allowance of its own. See `queuety account allowances`.")
    await app.accounts.remove_allowance(name)
    return Report({"removed": name}, f"Removed the allowance of {name!r}.")


@connected(cli)
async def credit(app: Queuety, account: Account, amount: Amount, key: Key = None) -> Report:
    """Raise an account's limit for the present period, or for good if its allowance has no period."""
    is_added = await app.accounts.credit(account, amount, idempotency_key=key)
    balance = await app.accounts.balance(account)
    notes = [f"Credited {amount}." if is_added else "That key was used before, so nothing was added."]
    if balance.limit is None:
        notes.append("The account has no allowance, so nothing limits it. Check its spelling.")
    return _shown(balance, *notes)


async def _stored(app: Queuety, name: str) -> list[AllowanceRow]:
    return [each for each in await read_allowances(app.db) if each.given_name == name]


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
