"""DBOS. Children start in their parent's process, which is quicker than through a queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, DBOSClient

from benchmarks.harness.ledger import ledger
from benchmarks.peers.interface import STEPS, Settings

RUN_COMPLETED = "SELECT status = 'SUCCESS' FROM dbos.workflow_status WHERE workflow_uuid = $1"
COUNT_COMPLETED_RUNS = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"


class Client:
    def __init__(self, dbos: DBOSClient) -> None:
        self.dbos = dbos

    async def start(self, workflow: str, first: int, width: int) -> str:
        handle = await self.dbos.enqueue_async(
            {"queue_name": "main", "workflow_name": workflow}, first, width
        )
        return handle.workflow_id


@asynccontextmanager
async def connect(dsn: str, settings: Settings) -> AsyncIterator[Client]:
    DBOS.logger.disabled = True
    await asyncio.to_thread(DBOS.migrate, dsn)
    dbos = DBOSClient(system_database_url=dsn)
    await dbos.register_queue_async(
        "main", worker_concurrency=settings["concurrency"], polling_interval_sec=settings["poll_ms"] / 1000
    )
    yield Client(dbos)
    dbos.destroy()


@DBOS.step()
async def step(key: int) -> int:
    ledger.record(key)
    return key


@DBOS.workflow(name="pipeline")
async def pipeline(first: int, width: int) -> None:
    for key in range(first, first + STEPS):
        await step(key)


@DBOS.workflow(name="fan_out")
async def fan_out(first: int, width: int) -> None:
    await asyncio.gather(*(step(key) for key in range(first, first + width)))
    await step(first + width)


@DBOS.workflow(name="child")
async def child(key: int) -> int:
    return await step(key)


@DBOS.workflow(name="children")
async def children(first: int, width: int) -> None:
    handles = [await DBOS.start_workflow_async(child, key) for key in range(first, first + width)]
    for handle in handles:
        await handle.get_result(polling_interval_sec=0.01)
    await step(first + width)


async def work(dsn: str, settings: Settings) -> None:
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": dsn,
            "max_executor_threads": settings["threads"],
            "sys_db_pool_size": settings["pool"],
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()  # On this loop, so that workflows run here.
    await asyncio.Event().wait()
