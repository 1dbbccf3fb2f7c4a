"""The app that worker processes run. A test lets its handlers go on by noting "open" in the ledger."""

import asyncio
import os
import signal
import time

from queuety_async import InvalidTransition, Queuety, State, current
from tests.support.ledger import VARIABLE, Ledger, note

app = Queuety(schema=os.environ.get("QUEUETY_SCHEMA", "queuety"), group_cost_budgets={"scarce": 5})


def is_open():
    return bool(Ledger(os.environ[VARIABLE]).entries("open", to=os.getpid()))


async def gate():
    note("started", job=current().job_id, attempt=current().attempt)
    try:
        while not is_open():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        note("stopped", job=current().job_id)
        raise
    note("ended", job=current().job_id)


async def write_effect():
    connection = await current().transaction()
    await connection.execute(f'INSERT INTO "{app.db.settings.schema}".effects VALUES ($1)', os.getpid())


@app.job
async def quick(text: str = "") -> int:
    note("quick", job=current().job_id)
    return os.getpid()


@app.job(concurrency_group="scarce", cost_units=5)
async def held() -> int:
    await gate()
    return os.getpid()


@app.job
async def obstinate(writes: bool) -> int:
    """Goes on after it is told to stop, and tries to store all that a handler can."""
    if writes:
        await write_effect()
    try:
        await gate()
    except asyncio.CancelledError:
        for store in (current().charge(7), current().progress(1), current().emit("late")):
            try:
                await store
            except InvalidTransition:
                note("refused")
    return os.getpid()


@app.job
async def locks_a_row() -> int:
    connection = await current().transaction()
    await connection.execute(f'UPDATE "{app.db.settings.schema}".effects SET pid = $1', os.getpid())
    await gate()
    return os.getpid()


@app.job
async def blocks(seconds: float) -> int:
    note("started", job=current().job_id, attempt=current().attempt)
    if current().attempt == 1:
        time.sleep(seconds)  # noqa: ASYNC251
    return os.getpid()


@app.job
def blocks_a_thread() -> None:
    note("started")
    time.sleep(600)


@app.job
async def poison() -> None:
    note("poisoned")
    await asyncio.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


@app.job
async def bystander() -> None:
    await asyncio.sleep(0.5)


@app.step
async def first(state: State) -> State:
    note("first")
    return {"trail": ["first"]}


@app.step(concurrency_group="scarce", cost_units=5)
async def second(state: State) -> State:
    await write_effect()
    await gate()
    return {"trail": [*state["trail"], "second"]}


two_steps = app.workflow("two_steps").then(first).then(second)
