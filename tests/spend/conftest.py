import pytest

from queuety_async import BudgetExceeded, current


@pytest.fixture
def pay(app):
    """`await pay(account, amount)` makes one charge in a job, and returns its refusal, if any."""
    refusals = {}

    @app.job(name="pay", account="{account}")
    async def job(account: str, amount: int, actual: int | None = None):
        try:
            charge = await current().charge(amount)
        except BudgetExceeded as refusal:
            refusals[current().job_id] = refusal
        else:
            if actual is not None:
                await charge.settle(actual)

    async def pay(*arguments):
        handle = await job.dispatch(*arguments)
        await app.worker().flush()
        await handle.result(timeout=0)
        return refusals.get(handle.id)

    return pay


@pytest.fixture
def ledger(conn):
    """`await ledger("account, amount")` gives those columns of every row, oldest first."""

    async def ledger(columns):
        return [tuple(row) for row in await conn.fetch(f"SELECT {columns} FROM spend_ledger ORDER BY id")]

    return ledger
