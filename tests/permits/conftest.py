import asyncio

import pytest

from tests.support.waiting import eventually


class Caller:
    """Asks for a permit in a task of its own, and holds it until it is told to leave."""

    def __init__(self, app, **terms):
        self.entered = asyncio.Event()
        self._may_leave = asyncio.Event()
        self.task = asyncio.create_task(self._call(app, terms))

    async def _call(self, app, terms):
        async with app.permit(**terms) as self.permit:
            self.entered.set()
            await self._may_leave.wait()

    async def has_entered(self):
        await asyncio.wait_for(self.entered.wait(), 20)
        return self

    async def leave(self, **settled):
        self.permit.settle(**settled)
        self._may_leave.set()
        await self.task


@pytest.fixture
async def ask(app):
    callers = []

    def ask(of=app, **terms):
        callers.append(Caller(of, **terms))
        return callers[-1]

    yield ask
    for caller in callers:
        caller.task.cancel()
    await asyncio.gather(*(caller.task for caller in callers), return_exceptions=True)


@pytest.fixture
def waiting(conn):
    """Waits until this many permits are waiting, and gives their rows of `waiting_jobs`."""

    async def probe(count):
        rows = await conn.fetch("SELECT * FROM waiting_jobs WHERE name = '(permit)' ORDER BY id")
        return len(rows) == count and [rows]

    async def waiting(count=1):
        return (await eventually(lambda: probe(count)))[0]

    return waiting


@pytest.fixture
def ledger(app):
    async def ledger():
        rows = await app.db.fetch("SELECT amount, is_settled FROM queuety.spend_ledger ORDER BY id")
        return [tuple(row) for row in rows]

    return ledger


@pytest.fixture
def no_polls(monkeypatch):
    monkeypatch.setattr("queuety_async.worker.claiming.claim_planner.POLL", 3600)
