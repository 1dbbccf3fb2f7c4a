"""Absurd. A client is one connection, and a task may only await children in another queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import asyncpg
from absurd_sdk import AsyncAbsurd, AsyncTaskContext
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.harness.ledger import ledger
from benchmarks.peers.interface import STEPS, Settings

RUN_COMPLETED = "SELECT state = 'completed' FROM absurd.t_main WHERE task_id = $1"
COUNT_COMPLETED_RUNS = """
    SELECT count(*) FROM (TABLE absurd.t_main UNION ALL TABLE absurd.t_children) AS tasks
    WHERE state = 'completed'
"""


class Client:
    def __init__(self, absurd: AsyncAbsurd) -> None:
        self.absurd = absurd

    async def start(self, workflow: str, first: int, width: int) -> object:
        return (await self.absurd.spawn(workflow, [first, width], queue="main"))["task_id"]


@asynccontextmanager
async def connect(dsn: str, settings: Settings) -> AsyncIterator[Client]:
    installer = await asyncpg.connect(dsn)
    await installer.execute(BUNDLED_SCHEMA_SQL)  # What `absurdctl init` hands to psql.
    await installer.close()
    absurd = AsyncAbsurd(dsn)
    for queue in ("main", "children"):
        await absurd.create_queue(queue)
    yield Client(absurd)
    await absurd.close()


async def _record(key: int) -> int:
    ledger.record(key)
    return key


async def step(key: int, context: AsyncTaskContext) -> int:
    return await context.step(str(key), partial(_record, key))


async def pipeline(params: list[int], context: AsyncTaskContext) -> None:
    first, _ = params
    for key in range(first, first + STEPS):
        await step(key, context)


async def fan_out(params: list[int], context: AsyncTaskContext) -> None:
    first, width = params
    await asyncio.gather(*(step(key, context) for key in range(first, first + width)))
    await step(first + width, context)


async def children(absurd: AsyncAbsurd, params: list[int], context: AsyncTaskContext) -> None:
    first, width = params
    # A key keeps a retried parent from starting a child twice, for less than a step would cost.
    spawned = [
        await absurd.spawn("child", key, queue="children", idempotency_key=str(key))
        for key in range(first, first + width)
    ]
    for child in spawned:
        await context.await_task_result(str(child["task_id"]), queue_name="children")
    await step(first + width, context)


async def work(dsn: str, settings: Settings) -> None:
    clients = []
    for _ in range(settings["clients"]):
        absurd = AsyncAbsurd(dsn, queue_name="main")
        absurd.register_task("pipeline")(pipeline)
        absurd.register_task("fan_out")(fan_out)
        absurd.register_task("children")(partial(children, absurd))
        clients.append(absurd)
    for _ in range(settings.get("child_clients", 0)):
        absurd = AsyncAbsurd(dsn, queue_name="children")
        absurd.register_task("child")(step)
        clients.append(absurd)
    options = {"concurrency": settings["concurrency"], "poll_interval": settings["poll_ms"] / 1000}
    await asyncio.gather(*(absurd.start_worker(**options) for absurd in clients))
