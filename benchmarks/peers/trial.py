"""One system on one clean database: its client, its workers, and a connection that watches them."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import asyncpg

from benchmarks.harness.child import Child, child
from benchmarks.harness.ledger import WrongResult, check_ran_once
from benchmarks.harness.timing import seen
from benchmarks.peers.interface import Client, Settings, System


@dataclass
class Trial:
    name: str
    system: System
    settings: Settings
    client: Client
    watcher: asyncpg.Connection
    worker_dsn: str
    stack: AsyncExitStack
    workers: list[Child] = field(default_factory=list)
    started_at: float = 0  # When the last worker was told to connect.
    # Set by verify(), from the workers' ledgers.
    worker_memory_mb: float = 0
    spans: list[tuple[float, float]] = field(default_factory=list)

    async def start_worker(self) -> Child:
        worker = await self.stack.enter_async_context(child("benchmarks.peers.worker"))
        self.started_at = await worker.call("start", self.name, self.worker_dsn, self.settings)
        self.workers.append(worker)
        return worker

    async def start_idle_workers(self, count: int) -> list[Child]:
        """Workers that have run nothing, and are listening before there is work."""
        workers = [await self.start_worker() for _ in range(count)]
        await asyncio.sleep(0.5)
        return workers

    async def verify_jobs(self, count: int) -> None:
        await seen(self.watcher, self.system.NO_JOBS_LEFT, every=0.05)
        await self.verify(count, self.system.COUNT_COMPLETED_JOBS, count)

    async def verify(self, calls: int, count_completed: str, expected: int) -> None:
        """Both the handlers and the database must say that everything ran once."""
        reports = [await worker.call("report") for worker in self.workers]
        check_ran_once((key for report in reports for key in report["keys"]), calls)
        if (completed := await self.watcher.fetchval(count_completed)) != expected:
            raise WrongResult(f"The database shows {completed} completed, not {expected}.")
        self.worker_memory_mb = max(report["memory_mb"] for report in reports)
        self.spans = [span for report in reports for span in report["spans"]]
