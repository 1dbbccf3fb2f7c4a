"""Calls the async functions of a module in another process, which runs on uvloop.

Arguments and results travel as lines of JSON. A child exits when its input closes, so none outlives
its parent.
"""

import asyncio
import importlib
import json
import os
import sys
import traceback
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvloop

ROOT = Path(__file__).parents[2]
LONGEST_LINE = 1 << 30
OFFLINE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")

_background: set[asyncio.Task[None]] = set()


class ChildFailed(Exception):
    """The child exited instead of answering. Its traceback is on stderr."""


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.pid = process.pid
        self._requests = process.stdin
        self._replies = process.stdout

    def ask(self, function: str, *arguments: object) -> None:
        """Start a call. Take its `reply()` before the next."""
        self._requests.write(json.dumps([function, arguments]).encode() + b"\n")

    async def reply(self) -> Any:
        if line := await self._replies.readline():
            return json.loads(line)
        raise ChildFailed(f"Process {self.pid} exited without an answer.")

    async def call(self, function: str, *arguments: object) -> Any:
        self.ask(function, *arguments)
        return await self.reply()


@asynccontextmanager
async def child(
    module: str, python: str | Path = sys.executable, *, is_offline: bool = False
) -> AsyncIterator[Child]:
    """Run `module` for the length of the block. It ends at once, with no chance to clean up.

    With `is_offline`, it and its descendants have a network of their own, with nothing but loopback.
    """
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *(OFFLINE if is_offline else ()),
        python,
        "-m",
        "benchmarks.harness.child",
        module,
        stdin=pipe,
        stdout=pipe,
        cwd=ROOT,
        limit=LONGEST_LINE,
    )
    assert process.stdin
    try:
        yield Child(process)
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), 5)
        except TimeoutError:
            process.kill()
            await process.wait()


def in_background(work: Coroutine[Any, Any, object]) -> None:
    """In a child: keep `work` running after the call returns. If it fails, the child exits."""

    async def exit_on_failure() -> None:
        try:
            await work
        except Exception:
            traceback.print_exc()
            os._exit(1)

    task = asyncio.create_task(exit_on_failure())
    _background.add(task)
    task.add_done_callback(_background.discard)


async def _serve(module_name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the module prints must not pass for a reply.
    sys.stdout = sys.stderr
    module = importlib.import_module(module_name)
    requests = asyncio.StreamReader(LONGEST_LINE)
    protocol = asyncio.StreamReaderProtocol(requests)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)

    async def answer(function: str, arguments: list[object]) -> None:
        print(json.dumps(await getattr(module, function)(*arguments)), file=replies, flush=True)

    async for line in requests:
        in_background(answer(*json.loads(line)))
    os._exit(0)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
