"""Queuety, on default settings but for `concurrency`."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import msgspec

from benchmarks.harness.ledger import ledger
from benchmarks.peers.interface import HOLD_SECONDS, LIMIT, STEPS, Settings, order_for
from queuety_async import Queuety, Rate, State, current

NO_JOBS_LEFT = "SELECT max(id) IS NULL FROM queuety.jobs"
COUNT_COMPLETED_JOBS = "SELECT count(*) FROM queuety.job_status WHERE status = 'completed' AND attempts = 1"
RUN_COMPLETED = "SELECT status = 'completed' FROM queuety.workflow_status WHERE id = $1"
COUNT_COMPLETED_RUNS = "SELECT count(*) FROM queuety.workflow_status WHERE status = 'completed'"

app = Queuety()


@app.job
async def empty(key: int) -> None:
    ledger.record(key)


class Line(msgspec.Struct):
    text: str
    quantity: int
    price: float


@app.job(uses={"tenant:{tenant}": 1, "model": 1, "model:tokens": 500})
async def order(key: int, tenant: int, lines: list[Line]) -> None:
    ledger.record(key)


@app.job(concurrency_group="limited")
async def limited(key: int) -> None:
    await ledger.hold(key, HOLD_SECONDS)


@app.step
async def step(state: State) -> State:
    ledger.record(state["key"])
    return {"key": state["key"] + 1}


@app.step
async def branch(state: State, item: int) -> State:
    ledger.record(item)
    return {"key": item}


async def record(key: int) -> int:
    ledger.record(key)
    return key


admitted = app.job(record)


@app.durable
async def with_steps(first: int) -> None:
    for key in range(first, first + STEPS):
        await current().step("step", partial(record, key))


@app.durable
async def with_jobs(first: int) -> None:
    for key in range(first, first + STEPS):
        await admitted(key)


pipeline = app.workflow("pipeline")
for _ in range(STEPS):
    pipeline = pipeline.then(step)

child = app.workflow("child").then(step)

JOBS = {
    "empty": empty.bind,
    "limited": limited.bind,
    "order": lambda key: order.bind(**order_for(key)),
}
FUNCTIONS = {"with_steps": with_steps, "with_jobs": with_jobs}
WORKFLOWS = {
    "pipeline": pipeline,
    "fan_out": app.workflow("fan_out").for_each("keys", branch, "results").then(step),
    "children": (
        app.workflow("children")
        .start_workflows("keys", child, result_key="ids", payload_key="key", inherit_state=False)
        .wait_for_workflows("ids", result_key="results")
        .then(step)
    ),
}


class Client:
    async def dispatch(self, key: int) -> None:
        await empty.dispatch(key)

    async def dispatch_many(self, job: str, keys: Sequence[int]) -> None:
        await app.jobs.dispatch_many(map(JOBS[job], keys))

    async def start(self, workflow: str, first: int, width: int) -> int:
        if workflow in FUNCTIONS:
            return (await FUNCTIONS[workflow].dispatch(first)).id
        state = {"keys": list(range(first, first + width)), "key": first + width}
        return (await WORKFLOWS[workflow].dispatch(state)).id


@asynccontextmanager
async def connect(dsn: str, settings: Settings) -> AsyncIterator[Client]:
    os.environ["QUEUETY_DSN"] = dsn
    async with app:
        if settings.get("job") == "limited":
            await app.groups.set_budget("limited", LIMIT)
        elif settings.get("job") == "order":
            await app.groups.set_budget("tenant:*", 3)
            await app.groups.set_budget("model", 1000)
            await app.groups.set_rate("model:tokens", Rate(10**9, per=60))
        yield Client()


async def work(dsn: str, settings: Settings) -> None:
    os.environ["QUEUETY_DSN"] = dsn
    async with app:
        await app.worker(concurrency=settings["concurrency"]).run()
