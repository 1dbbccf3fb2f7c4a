import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import anyio
import httpx


@asynccontextmanager
async def started(*arguments, **options):
    """`queuety` as a real process, with its output and its errors on one pipe."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "queuety_async",
        *map(str, arguments),
        start_new_session=True,
        **streams | options,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


async def line_with(process, text):
    seen = ""
    while text not in (line := (await process.stdout.readline()).decode()):
        assert line, seen
        seen += line
    return line


def page(url):
    return httpx.get(url, trust_env=False, timeout=30).raise_for_status().content


async def read_until(keyboard, text):
    """What a terminal shows, up to `text`."""
    seen = b""
    while text not in seen:
        await anyio.wait_readable(keyboard)
        seen += os.read(keyboard, 4096)
    return seen
