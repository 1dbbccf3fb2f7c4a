"""The socket between a pool's parent and one child: orders go down, and the worker's ids come up.

Orders are not signals, because a terminal or systemd signals parent and children alike, and a second
signal skips the drain. The kernel closes the parent's end however the parent dies.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum

from queuety_async.errors import InvalidDefinition

VARIABLE = "_QUEUETY_POOL_SOCKET"


class Order(IntEnum):
    RETIRE = 1
    """Stop claiming, and let the running jobs take as long as they need."""
    DRAIN = 2
    STOP = 3


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.end = end

    @classmethod
    def to_parent(cls) -> "Channel":
        if VARIABLE not in os.environ:
            raise InvalidDefinition("Only a pool can start a worker as its child. Use --workers.")
        end = socket.socket(fileno=int(os.environ.pop(VARIABLE)))
        end.set_inheritable(False)
        return cls(end)

    def send(self, number: int) -> None:
        with suppress(OSError):  # the other side has gone, which is noticed elsewhere
            self.end.sendall(number.to_bytes(8))

    def received(self) -> Iterator[int]:
        """Until the other end closes; on an end that doesn't block, what has come so far."""
        with suppress(OSError):
            while message := self.end.recv(8):
                yield int.from_bytes(message)
