"""One of a pool's processes, as its parent sees it."""

import os
import socket
import subprocess
from contextlib import suppress

import anyio
import psutil
from anyio.abc import Process

from queuety_async.pool.channel import VARIABLE, Channel, Order


class Child:
    def __init__(self, process: Process, channel: Channel) -> None:
        self.pid = process.pid
        self.started_at = anyio.current_time()
        self.is_leaving = False
        self._process = process
        self._channel = channel
        self._worker_id: int | None = None

    @classmethod
    async def start(cls, command: list[str]) -> "Child":
        own, theirs = socket.socketpair()
        with theirs:
            try:
                process = await anyio.open_process(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=None,
                    stderr=None,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {VARIABLE: str(theirs.fileno())},
                )
            except BaseException:
                own.close()
                raise
        return cls(process, Channel(own))

    def worker_id(self) -> int | None:
        """The last id that it has sent, or None until its worker has started."""
        while (worker_id := self._channel.receive_now()) is not None:
            self._worker_id = worker_id
        return self._worker_id

    def memory(self) -> int:
        try:
            return psutil.Process(self.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def order(self, order: Order) -> None:
        self.is_leaving = True
        self._channel.send(order)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def wait(self) -> int:
        """Its exit status, or minus the signal that killed it. Cancelling the wait kills the process."""
        try:
            await self._process.aclose()
            return await self._process.wait()
        finally:
            self.worker_id()  # Read the last id before the socket closes.
            self._channel.close()
