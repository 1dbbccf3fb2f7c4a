"""A durable throwaway PostgreSQL, a clean database for each trial, and the facts to report about both."""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil

from benchmarks.harness.ports import free_port
from benchmarks.harness.timing import now
from queuety_async.localdb import throwaway

SETTINGS = {"fsync": "on", "synchronous_commit": "on", "full_page_writes": "on", "shared_buffers": "512MB"}


SET_UPS = {
    "local": "a Unix socket, and the machine's own disk",
    "cloud": "loopback TCP, and 1 ms added to each sync of the write-ahead log",
}
SLOW_DISK = Path(__file__).with_name("slow_disk.c")


def add_server_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--set-up", choices=SET_UPS, default="local", help="cloud is TCP, with 1 ms added to each commit")
    add("--postgres", type=assignment, action="append", default=[], metavar="NAME=VALUE", help="repeatable")


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


@contextmanager
def postgres(settings: Mapping[str, str], set_up: str = "local") -> Iterator[str]:
    """The DSN of a server that lasts for the block. `settings` add to those above."""
    settings = {**SETTINGS, **settings}
    if set_up == "local":
        with throwaway(settings) as server:
            yield server.dsn
    else:
        with _slow_disk() as library, throwaway(settings, free_port(), {"LD_PRELOAD": library}) as server:
            yield server.tcp_dsn


@contextmanager
def _slow_disk() -> Iterator[str]:
    """The path of the library that slows a server's commits."""
    if not shutil.which("cc"):
        raise SystemExit("The cloud set-up needs a C compiler named cc. On Debian, install gcc.")
    # The server may run as another user, who can't enter TMPDIR.
    with tempfile.TemporaryDirectory(prefix="queuety-disk-", dir="/tmp") as directory:
        library = Path(directory, "slow_disk.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-O2", "-o", library, SLOW_DISK], check=True)
        library.chmod(0o755)
        library.parent.chmod(0o755)
        yield str(library)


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
            for name in ("server_version", *SETTINGS, *settings)
        }
        sync_seconds = await _sync_seconds(admin)
    memory_gb = psutil.virtual_memory().total / 2**30
    return {
        "Hardware": f"{len(os.sched_getaffinity(0))} {platform.machine()} cores and {memory_gb:.0f} GiB, "
        "shared by client, workers and PostgreSQL",
        "Disk sync": f"{sync_seconds * 1e6:,.0f} µs of each commit (median)",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.release()}",
        "PostgreSQL": ", ".join(f"{name}={value}" for name, value in shown.items()),
    }


async def _sync_seconds(connection: asyncpg.Connection) -> float:
    """What waiting for the disk adds to a commit, as a client sees it."""
    await connection.execute("CREATE TABLE commits ()")
    medians = []
    for is_synchronous in ("off", "on"):
        await connection.execute(f"SET synchronous_commit = {is_synchronous}")
        times = []
        for _ in range(200):
            start = now()
            await connection.execute("INSERT INTO commits DEFAULT VALUES")
            times.append(now() - start)
        medians.append(statistics.median(times))
    await connection.execute("DROP TABLE commits")
    return medians[1] - medians[0]
