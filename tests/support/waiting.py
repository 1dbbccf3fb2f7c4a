import asyncio
import inspect


async def eventually(probe, timeout=20):
    """Wait until `probe()`, which may be async, gives something true, and return that."""
    async with asyncio.timeout(timeout):
        while True:
            value = probe()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(0.01)


async def reaches(handle, status, timeout=20):
    """Wait until a job, run or machine has this status, and return its whole status."""

    async def probe():
        found = await handle.status()
        return found if found.status == status else None

    return await eventually(probe, timeout)


async def holds_someone_up(conn):
    """Wait until another connection is waiting for a lock that `conn` holds."""
    blocked = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    await eventually(lambda: conn.fetchval(blocked))
