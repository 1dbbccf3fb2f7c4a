"""`app.accounts`: allowances, credit and balances."""

import builtins
from datetime import datetime

import asyncpg
import msgspec

from queuety_async.errors import InvalidDefinition
from queuety_async.recording import recorded_in_bodies
from queuety_async.spend.allowance import Allowance, Period, allowance_row, write_allowances
from queuety_async.store.database import Database
from queuety_async.store.paging import LARGEST_PAGE
from queuety_async.values.tags import checked_account
from queuety_async.values.text import checked_name
from queuety_async.values.units import whole

READ_BALANCE = "SELECT $1::text AS account, * FROM queuety.balance_of($1, queuety.now())"
LIST_BALANCES = """
SELECT * FROM queuety.account_status WHERE account > $1 AND starts_with(account, $2) ORDER BY account LIMIT $3
"""
CREDIT = "SELECT queuety.credit_account($1, $2, $3)"


class Balance(msgspec.Struct, frozen=True):
    """An account in its present period: a row of the view `account_status`.

    An account with no allowance has no `limit` and no `remaining`, and its figures are those of all time.
    """

    account: str
    limit: int | None
    """Its allowance and its credit together."""
    spent: int
    """It includes `unsettled`."""
    unsettled: int
    remaining: int | None
    """Never below 0, although a settle can take `spent` past `limit`."""
    resets_at: datetime | None
    allowance: int | None
    credit: int
    per: Period | None
    timezone: str | None
    allowance_name: str | None
    """The name or pattern under which its allowance was declared or set."""


@recorded_in_bodies
class Accounts:
    """`app.accounts`. An account needs no creating: it is any name that work is done for."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def set_allowance(self, name: str, allowance: Allowance | None) -> None:
        """Override the declared allowance of an account or a `prefix*` pattern; `None` returns to it.

        It holds for every charge that is made once the call has returned, and lasts across restarts.
        """
        await write_allowances(self._db.session, [allowance_row(name, allowance, is_declared=False)])

    async def remove_allowance(self, name: str) -> None:
        """Remove the set and the declared allowance. Opening an app that declares it brings that back."""
        rows = [allowance_row(name, None, is_declared=is_declared) for is_declared in (False, True)]
        await write_allowances(self._db.session, rows)

    async def credit(self, account: str, amount: int, *, idempotency_key: str | None = None) -> bool:
        """Raise the account's limit for the present period, or for good if its allowance has no period.

        Returns `False`, and adds nothing, if this account has had a credit with that key.
        """
        account, amount = checked_account(account), whole(amount, "a credit's amount")
        key = None if idempotency_key is None else checked_name(idempotency_key, "idempotency_key")
        try:
            [(is_added,)] = await self._db.fetch(CREDIT, account, amount, key)
        except asyncpg.NumericValueOutOfRangeError as error:
            raise InvalidDefinition(
                f"A credit of {amount} would take the credit of {account!r} past the limit of {2**63 - 1}."
            ) from error
        return bool(is_added)

    async def balance(self, account: str) -> Balance:
        """Read what the account has spent and has left, in its present period."""
        [row] = await self._db.fetch(READ_BALANCE, checked_account(account))
        return Balance(**row)

    async def list(self, *, prefix: str = "", after: str = "", limit: int = 100) -> builtins.list[Balance]:
        """The accounts that were ever charged or credited, or have an allowance of their own, by name.

        For the next page, pass the last one's name as `after`.
        """
        rows = await self._db.fetch(
            LIST_BALANCES,
            after and checked_name(after, "after"),
            prefix and checked_name(prefix, "prefix"),
            whole(limit, "limit", maximum=LARGEST_PAGE),
        )
        return [Balance(**row) for row in rows]
