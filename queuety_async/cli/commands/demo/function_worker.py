"""A worker for the demo's durable functions, in a process of its own so that the demo can kill it."""

import asyncio
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import Process

from queuety_async.cli.commands.demo.digest import FUNCTIONS_QUEUE, build
from queuety_async.cli.commands.demo.meter import Meter
from queuety_async.cli.display.logs import set_up_logging

LEASE = 2
"""It is this short so that nobody has to wait long for the killed worker's job."""


@asynccontextmanager
async def function_worker(dsn: str, schema: str) -> AsyncIterator[Process]:
    """The process lasts for the block. Its own session keeps a Ctrl-C in the terminal from reaching it."""
    process = await anyio.open_process(
        [sys.executable, "-P", "-c", f"from {__name__} import main; main()", schema],
        env=os.environ | {"QUEUETY_DSN": dsn, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.DEVNULL,
        stderr=None,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        with anyio.CancelScope(shield=True):
            await process.aclose()


async def _work(schema: str) -> None:
    app = build(os.environ["QUEUETY_DSN"], schema, Meter(), "functions").app
    async with app.worker(queues=[FUNCTIONS_QUEUE], lease=LEASE):
        # The demo writes nothing to this pipe, so this returns when the demo has ended, however it ends.
        await anyio.wait_readable(sys.stdin.fileno())


def main() -> None:
    set_up_logging("critical")
    asyncio.run(_work(sys.argv[1]))
