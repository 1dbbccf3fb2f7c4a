"""Where a trial's time goes: py-spy for Python, `pg_stat_statements` for SQL. Both slow it down."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from benchmarks.harness.output import figure, table
from benchmarks.harness.server import connected

SERVER_SETTINGS = {"shared_preload_libraries": "pg_stat_statements", "pg_stat_statements.track": "all"}

DEAREST_STATEMENTS = r"""
    SELECT total_exec_time, calls, rows, left(regexp_replace(query, '\s+', ' ', 'g'), 140)
    FROM pg_stat_statements JOIN pg_database ON dbid = oid
    WHERE datname = current_database()
    ORDER BY total_exec_time DESC LIMIT 25
"""


@asynccontextmanager
async def profiled(pid: int, dsn: str, directory: Path) -> AsyncIterator[None]:
    """Writes `stacks.txt` (folded, of `pid` and its descendants) and `statements.md` to `directory`."""
    await asyncio.to_thread(directory.mkdir, parents=True, exist_ok=True)
    flags = ["--subprocesses", "--nonblocking", "--format=raw", f"--output={directory / 'stacks.txt'}"]
    spy = await asyncio.create_subprocess_exec(
        "py-spy", "record", f"--pid={pid}", *flags, stdout=asyncio.subprocess.DEVNULL
    )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            spy.send_signal(signal.SIGINT)
        await spy.wait()
    async with connected(dsn) as connection:
        await connection.execute("CREATE EXTENSION pg_stat_statements")
        statements = await connection.fetch(DEAREST_STATEMENTS)
    rows = [[*map(figure, numbers), query] for *numbers, query in statements]
    (directory / "statements.md").write_text(table(["ms", "Calls", "Rows", "Statement"], rows) + "\n")
