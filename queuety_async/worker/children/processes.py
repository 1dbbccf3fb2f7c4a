"""A worker's child processes. Each runs one job at a time, and is kept a while for the next."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import anyio
import psutil
from anyio.abc import Process

from queuety_async.context import Context, Settle
from queuety_async.errors import Abort
from queuety_async.worker.children.messages import (
    ChildCall,
    ChildRaised,
    ChildReturned,
    ContextCall,
    find_function,
)

PROGRAM = "queuety_async.worker.children.child"
IDLE_SECONDS = 30.0
CONTEXT_ATTRIBUTES = [
    name for name in Context.__annotations__ if name not in ("resources", "_account", "_tags")
]


class ChildProcess:
    def __init__(self, module: str, process: Process, connection: Connection) -> None:
        self.module = module
        self.handler: str | None = None
        self.is_starting = True
        self.idle_since: float | None = None
        self._process = process
        self._connection = connection

    @classmethod
    async def start(cls, module: str) -> "ChildProcess":
        own, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", PROGRAM, str(theirs.fileno()), module, _preparation(module)]
            # In a session of its own, Ctrl-C doesn't reach it, and what it starts can be ended with it.
            process = await anyio.open_process(
                command,
                stdin=subprocess.PIPE,
                stdout=None,
                stderr=None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return cls(module, process, own)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def memory(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    async def run(self, call: ChildCall, context: Context) -> ChildReturned | ChildRaised:
        settles: list[Settle] = []
        try:
            if self.is_starting:
                await self._receive()
                self.is_starting = False
            self._connection.send(call)
            while isinstance(message := await self._receive(), ContextCall):
                self._connection.send(await _carry_out(message, context, settles))
        except (EOFError, ConnectionError):
            status = await self._process.wait()
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise ChildProcessError(f"the job's process {ending}") from None
        answer: ChildReturned | ChildRaised = message
        return answer

    async def _receive(self) -> Any:
        await anyio.wait_readable(self._connection.fileno())
        return self._connection.recv()

    async def end(self) -> None:
        """Kill it and all that it started, and wait until it has gone."""
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a dead process.
            os.killpg(self._process.pid, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await self._process.aclose()
        self._connection.close()


class Children:
    def __init__(self) -> None:
        self._all: set[ChildProcess] = set()

    @property
    def is_starting(self) -> bool:
        return any(child.is_starting for child in self._all)

    def memory(self) -> list[tuple[str | None, int]]:
        return [(None if child.idle_since else child.handler, child.memory()) for child in self._all]

    async def call(self, bound: Callable[[], Any], context: Context) -> Any:
        """Call a handler, bound to its arguments, in a child. Cancelling this ends the child."""
        assert isinstance(bound, partial)
        module, name = _address_of(bound.func)
        attributes = {each: getattr(context, each) for each in CONTEXT_ATTRIBUTES} | {
            "resources": None,
            "_account": context.account,
            "_tags": context.tags,
        }
        child = self._find_idle(module) or await ChildProcess.start(module)
        child.handler, child.idle_since = context.name, None
        self._all.add(child)
        try:
            answer = await child.run(ChildCall(module, name, bound.args, bound.keywords, attributes), context)
        except BaseException:
            await self._end(child)
            raise
        child.idle_since = time.monotonic()
        if isinstance(answer, ChildReturned):
            return answer.value
        answer.error.add_note(f"In the job's process:\n{answer.traceback}")
        raise answer.error

    async def end_idle_ones(self) -> None:
        """Runs for as long as the worker does."""
        while True:
            await anyio.sleep(IDLE_SECONDS / 10)
            for child in list(self._all):
                if child.idle_since is not None and time.monotonic() - child.idle_since > IDLE_SECONDS:
                    await self._end(child)

    async def close(self) -> None:
        for child in list(self._all):
            await self._end(child)

    def _find_idle(self, module: str) -> ChildProcess | None:
        """The one that was used last, so that those which aren't needed stay idle and are ended."""
        idle = [each for each in self._all if each.idle_since and each.module == module and each.is_alive]
        return max(idle, key=lambda child: child.idle_since or 0, default=None)

    async def _end(self, child: ChildProcess) -> None:
        if child in self._all:
            self._all.remove(child)
            await child.end()


def _address_of(function: Callable[..., Any]) -> tuple[str, str]:
    module, name = function.__module__, function.__qualname__
    if find_function(module, name) is not function:
        raise Abort(f"in_process=True needs a function that can be imported, but {module}.{name} is another")
    return module, name


def _preparation(module: str) -> str:
    """What `multiprocessing.spawn.prepare` needs to make the same imports work in the child."""
    preparation: dict[str, Any] = {"sys_path": list(map(str, sys.path))}
    if module == "__main__":
        main = sys.modules["__main__"]
        if main.__spec__ is not None:
            preparation["init_main_from_name"] = main.__spec__.name
        else:
            preparation["init_main_from_path"] = main.__file__
    return json.dumps(preparation)


async def _carry_out(
    call: ContextCall, context: Context, settles: list[Settle]
) -> ChildReturned | ChildRaised:
    """A charge's `settle` can't be sent to the child, which gets its number in `settles` instead."""
    try:
        if call.method == "settle":
            number, *arguments = call.arguments
            return ChildReturned(await settles[number](*arguments))
        value = await getattr(context, call.method)(*call.arguments)
    except Exception as error:
        return ChildRaised(error)
    if call.method == "_charge":
        settles.append(value)
        return ChildReturned(len(settles) - 1)
    return ChildReturned(value)
