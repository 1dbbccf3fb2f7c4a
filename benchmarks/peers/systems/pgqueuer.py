"""PgQueuer, on its default of logged tables."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from benchmarks.harness.ledger import ledger
from benchmarks.peers.interface import HOLD_SECONDS, LIMIT, Settings, order_for

NO_JOBS_LEFT = "SELECT max(id) IS NULL FROM pgqueuer"
COUNT_COMPLETED_JOBS = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"


class Client:
    def __init__(self, queries: Queries) -> None:
        self.queries = queries

    async def dispatch(self, key: int) -> None:
        await self.queries.enqueue("empty", b"%d" % key)

    async def dispatch_many(self, job: str, keys: Sequence[int]) -> None:
        payloads = [json.dumps(order_for(key)).encode() if job == "order" else b"%d" % key for key in keys]
        await self.queries.enqueue([job] * len(keys), payloads, [0] * len(keys))


async def _skip_reset(connection: asyncpg.Connection) -> None:
    """Spares the query that asyncpg sends whenever a connection returns to its pool."""


async def _queries(dsn: str, pool: int) -> Queries:
    if pool == 1:
        return Queries(AsyncpgDriver(await asyncpg.connect(dsn)))
    connections = await asyncpg.create_pool(dsn, min_size=pool, max_size=pool, reset=_skip_reset)
    return Queries(AsyncpgPoolDriver(connections))


@asynccontextmanager
async def connect(dsn: str, settings: Settings) -> AsyncIterator[Client]:
    queries = await _queries(dsn, settings["client_pool"])
    await queries.install()
    yield Client(queries)


async def empty(job: Job) -> None:
    ledger.record(int(job.payload))


async def order(job: Job) -> None:
    ledger.record(json.loads(job.payload)["key"])


async def limited(job: Job) -> None:
    await ledger.hold(int(job.payload), HOLD_SECONDS)


async def work(dsn: str, settings: Settings) -> None:
    manager = QueueManager(await _queries(dsn, settings["worker_pool"]))
    # Only the entrypoint in use, so that the claim pays for no other.
    if settings.get("job") == "limited":
        manager.entrypoint("limited", concurrency_limit=LIMIT)(limited)
    elif settings.get("job") == "order":
        manager.entrypoint("order")(order)
    else:
        manager.entrypoint("empty")(empty)
    await manager.run(batch_size=settings["batch_size"])
