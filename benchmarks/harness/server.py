"""A durable throwaway PostgreSQL, a clean database for each trial, and the facts to report about both."""

import os
import platform
import statistics
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import asyncpg
import psutil

from benchmarks.harness.timing import now
from queuety_async.localdb import throwaway

SETTINGS = {"fsync": "on", "synchronous_commit": "on", "full_page_writes": "on", "shared_buffers": "512MB"}


@contextmanager
def postgres(settings: Mapping[str, str]) -> Iterator[str]:
    """The DSN of a server that lasts for the block. `settings` add to those above."""
    with throwaway(settings={**SETTINGS, **settings}) as server:
        yield server.dsn


@asynccontextmanager
async def connected(dsn: str) -> AsyncIterator[asyncpg.Connection]:
    connection = await asyncpg.connect(dsn)
    try:
        yield connection
    finally:
        await connection.close()


@asynccontextmanager
async def clean_database(dsn: str) -> AsyncIterator[str]:
    """The DSN of an empty database. Dropping it forces a checkpoint, so no trial pays for another."""
    async with connected(dsn) as admin:
        await admin.execute("CREATE DATABASE trial")
        try:
            yield urlsplit(dsn)._replace(path="/trial").geturl()
        finally:
            await admin.execute("DROP DATABASE trial WITH (FORCE)")


async def describe(dsn: str, settings: Mapping[str, str]) -> dict[str, str]:
    """The hardware, and the server's version and settings as the server itself reports them."""
    async with connected(dsn) as admin:
        shown = {
            name: await admin.fetchval("SELECT current_setting($1)", name)
            for name in ("server_version", "data_directory", *SETTINGS, *settings)
        }
    memory_gb = psutil.virtual_memory().total / 2**30
    return {
        "Hardware": f"{len(os.sched_getaffinity(0))} {platform.machine()} cores and {memory_gb:.0f} GiB, "
        "shared by client, workers and PostgreSQL",
        "Disk sync": f"{_sync_seconds(shown.pop('data_directory')) * 1e6:,.0f} µs (median, 8 kB, fdatasync)",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.release()}",
        "PostgreSQL": ", ".join(f"{name}={value}" for name, value in shown.items()),
    }


def _sync_seconds(directory: str) -> float:
    """Overwrites one page and syncs it, as a commit does to the write-ahead log."""
    times = []
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(200):
            start = now()
            os.pwrite(file.fileno(), bytes(8192), 0)
            os.fdatasync(file.fileno())
            times.append(now() - start)
    return statistics.median(times)
