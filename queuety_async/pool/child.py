"""One of a pool's processes, as its parent sees it."""

import os
import socket
import subprocess
import time

import psutil

from queuety_async.pool.channel import VARIABLE, Channel, Order


class Child:
    def __init__(self, command: list[str]) -> None:
        self.started_at = time.monotonic()
        self.is_leaving = False
        self._worker_id: int | None = None
        own, theirs = socket.socketpair()
        own.setblocking(False)
        self._channel = Channel(own)
        with theirs:
            try:
                self.process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {VARIABLE: str(theirs.fileno())},
                )
            except OSError:
                own.close()
                raise

    def worker_id(self) -> int | None:
        """`None` until its worker has started."""
        for worker_id in self._channel.received():
            self._worker_id = worker_id
        return self._worker_id

    def memory(self) -> int:
        try:
            return psutil.Process(self.process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def order(self, order: Order) -> None:
        self.is_leaving = True
        self._channel.send(order)

    def close(self) -> None:
        """Kill it, if it has not exited."""
        self.process.kill()
        self.process.wait()
        self.worker_id()
        self._channel.end.close()
