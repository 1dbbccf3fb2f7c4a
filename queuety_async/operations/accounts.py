"""Set allowances, and credit accounts."""

from msgspec import UNSET, UnsetType

from queuety_async.app import Queuety
from queuety_async.errors import InvalidTransition
from queuety_async.monitoring.accounts import allowances_under, find_accounts
from queuety_async.operations.result import ActionResult, refuse_if_changed, spelling_warning
from queuety_async.spend.accounts import Balance
from queuety_async.spend.allowance import Allowance


async def set_allowance(
    app: Queuety, name: str, allowance: Allowance, *, seen: int | UnsetType | None = UNSET
) -> ActionResult[Allowance]:
    """`name` may be a pattern. `seen` is the amount of the allowance that was in force."""
    balance = None if name.endswith("*") else await app.accounts.balance(name)
    if balance is not None and balance.allowance != allowance.amount:
        _refuse_if_allowance_changed(seen, balance)
    warning = await _doubt(app, name)
    await app.accounts.set_allowance(name, allowance)
    if (
        balance is not None
        and (spent := (await app.accounts.balance(name)).spent) > allowance.amount + balance.credit
    ):
        warning = f"It has spent {spent:,} already, so its next charge will be refused."
    how_often = "in all" if allowance.per is None else f"per {allowance.per} ({allowance.timezone})"
    return ActionResult(
        allowance, f"Set the allowance of {name!r} to {allowance.amount:,} {how_often}.", warning
    )


async def unset_allowance(
    app: Queuety, name: str, *, seen: int | UnsetType | None = UNSET
) -> ActionResult[dict[str, str]]:
    amounts = [each.amount for each in await allowances_under(app.db, name) if not each.is_declared]
    if not amounts:
        raise InvalidTransition(f"{name!r} has no allowance that was set.")
    refuse_if_changed(seen, amounts[0], f"The allowance of {name!r} has changed to {amounts[0]:,}")
    await app.accounts.set_allowance(name, None)
    text = f"Unset the allowance of {name!r}."
    if not name.endswith("*"):
        limit = (await app.accounts.balance(name)).limit
        text += " Nothing limits it now." if limit is None else f" Its limit is now {limit:,}."
    return ActionResult({"unset": name}, text)


async def remove_allowance(app: Queuety, name: str) -> ActionResult[dict[str, str]]:
    if not await allowances_under(app.db, name):
        raise InvalidTransition(f"{name!r} has no allowance of its own.")
    await app.accounts.remove_allowance(name)
    return ActionResult({"removed": name}, f"Removed the allowance of {name!r}.")


async def credit(app: Queuety, account: str, amount: int, key: str | None) -> ActionResult[Balance]:
    is_added = await app.accounts.credit(account, amount, idempotency_key=key)
    balance = await app.accounts.balance(account)
    text = (
        f"Credited {amount:,} to {account!r}."
        if is_added
        else "That credit was made before, so nothing was added."
    )
    if balance.remaining is None:
        return ActionResult(
            balance, text, "The account has no allowance, so nothing limits it. Check its spelling."
        )
    return ActionResult(balance, f"{text} It has {balance.remaining:,} left.")


def _refuse_if_allowance_changed(seen: object, balance: Balance) -> None:
    now = "been removed" if balance.allowance is None else f"changed to {balance.allowance:,}"
    refuse_if_changed(seen, balance.allowance, f"The allowance of {balance.account!r} has {now}")


async def _doubt(app: Queuety, name: str) -> str | None:
    """A warning if the name is no account's, but is part of another's. A new account is no cause for one."""
    stem = name.removesuffix("*")
    found = await find_accounts(app.db, stem, "busiest", skip=0, limit=100)
    used = [each.balance.account for each in found if each.balance.spent or each.balance.account != name]
    if not used or any(each.startswith(stem) for each in used):
        return None
    return spelling_warning(f"Nothing has been charged to {name!r}", used)
