"""The socket between a pool's parent and one child. The parent sends orders, and the child its worker's id.

Orders are not sent as signals, because a terminal or systemd signals the parent and its children alike,
and a child would take the parent's copy for a second signal. A socket also tells the child when its
parent has died, since the kernel then closes the parent's end.
"""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from enum import IntEnum

import anyio

from queuety_async.errors import InvalidDefinition

VARIABLE = "_QUEUETY_POOL_SOCKET"
MESSAGE_SIZE = 8


class Order(IntEnum):
    RETIRE = 1
    """Stop claiming, and let the running jobs take as long as they need."""
    DRAIN = 2
    """Stop claiming, and give the running jobs `drain_timeout`."""
    STOP = 3
    """Release the running jobs now."""


class Channel:
    """One end of a socket pair that carries whole numbers."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._end = end

    @classmethod
    def to_parent(cls) -> "Channel":
        if VARIABLE not in os.environ:
            raise InvalidDefinition("Only a pool can start a worker as its child. Use --workers.")
        end = socket.socket(fileno=int(os.environ.pop(VARIABLE)))
        end.set_inheritable(False)
        return cls(end)

    def send(self, number: int) -> None:
        with suppress(OSError):  # The other side has gone, which its reader will notice.
            self._end.sendall(number.to_bytes(MESSAGE_SIZE))

    def receive_now(self) -> int | None:
        """The next number that has arrived, or None if there is none."""
        with suppress(OSError):
            if message := self._end.recv(MESSAGE_SIZE):
                return int.from_bytes(message)
        return None

    async def __aiter__(self) -> AsyncIterator[int]:
        """Each number as it arrives, until the other end closes."""
        while True:
            await anyio.wait_readable(self._end)
            if (number := self.receive_now()) is None:
                return
            yield number

    def close(self) -> None:
        self._end.close()
