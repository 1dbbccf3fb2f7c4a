"""Hand-batched SQL with no features (no payloads, leases, retries or errors), as a guide to the limit."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg

from benchmarks.harness.child import in_background
from benchmarks.harness.ledger import ledger
from benchmarks.peers.interface import HOLD_SECONDS, LIMIT, STEPS, Settings

NO_JOBS_LEFT = "SELECT max(id) IS NULL FROM jobs"
COUNT_COMPLETED_JOBS = "SELECT count(*) FROM completed_jobs"
RUN_COMPLETED = "SELECT steps_left = 0 FROM runs WHERE id = $1"
COUNT_COMPLETED_RUNS = "SELECT count(*) FROM runs WHERE steps_left = 0"

SCHEMA = Path(__file__).with_suffix(".sql").read_text()
INSERT_JOBS = """
    WITH added AS (INSERT INTO jobs (key) SELECT unnest($1::bigint[])) SELECT pg_notify('jobs', '')
"""
INSERT_RUN = """
    WITH run AS (INSERT INTO runs (steps_left) VALUES ($2) RETURNING id)
    INSERT INTO jobs (key, run_id) SELECT $1, id FROM run RETURNING run_id, pg_notify('jobs', '')
"""


class Client:
    def __init__(self, connection: asyncpg.Connection) -> None:
        self.connection = connection
        self.turn = asyncio.Lock()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        self.wanted = asyncio.Event()

    async def dispatch(self, key: int) -> None:
        self.waiting[key] = committed = asyncio.get_running_loop().create_future()
        self.wanted.set()
        await committed

    async def share_inserts(self) -> None:
        while await self.wanted.wait():
            self.wanted.clear()
            batch, self.waiting = self.waiting, {}
            await self.dispatch_many("empty", list(batch))
            for committed in batch.values():
                committed.set_result(None)

    async def dispatch_many(self, job: str, keys: Sequence[int]) -> None:
        await self.connection.execute(INSERT_JOBS, keys)

    async def start(self, workflow: str, first: int, width: int) -> object:
        async with self.turn:
            return await self.connection.fetchval(INSERT_RUN, first, STEPS)


@asynccontextmanager
async def connect(dsn: str, settings: Settings) -> AsyncIterator[Client]:
    client = Client(await asyncpg.connect(dsn))
    await client.connection.execute(SCHEMA)
    in_background(client.share_inserts())
    yield client


async def work(dsn: str, settings: Settings) -> None:
    shared_limit = LIMIT if settings.get("job") == "limited" else None
    connection = await asyncpg.connect(dsn)
    running: dict[int, asyncio.Task[None]] = {}
    done: list[int] = []
    wanted = asyncio.Event()

    async def run(job_id: int, key: int) -> None:
        if shared_limit:
            await ledger.hold(key, HOLD_SECONDS)
        else:
            ledger.record(key)
        del running[job_id]
        done.append(job_id)
        wanted.set()

    await connection.add_listener("jobs", lambda *_: wanted.set())
    wanted.set()
    while await wanted.wait():
        wanted.clear()
        settling, room = done.copy(), settings["concurrency"] - len(running)
        done.clear()
        claimed = await connection.fetch(
            "SELECT id, key FROM exchange($1, $2, $3)", settling, room, shared_limit
        )
        for job_id, key in claimed:
            running[job_id] = asyncio.create_task(run(job_id, key))
