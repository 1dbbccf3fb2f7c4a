"""Have the kernel end a connection whose peer is gone. A server that only waits for a lock still answers."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[Any]
else:
    Connection = asyncpg.Connection

LONGEST_SILENCE = 30


class SocketConnection(Connection):
    """A connection that knows its socket. Unlike libpq, asyncpg neither sets keepalive nor shows the socket.

    The transport is found by asyncio's interface and not by its place among the arguments. If asyncpg ever
    stops passing one, connections still work, with the system's own keepalive settings.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        transports = (each for each in (*args, *kwargs.values()) if hasattr(each, "get_extra_info"))
        self.socket = next((transport.get_extra_info("socket") for transport in transports), None)


@dataclass(frozen=True)
class Keepalive:
    """libpq's settings. What is `None` is chosen so that a dead peer is noticed within `LONGEST_SILENCE`."""

    is_on: bool = True
    idle: int | None = None
    interval: int | None = None
    count: int | None = None
    user_timeout_ms: int | None = None

    def apply(self, connection: SocketConnection) -> None:
        peer = connection.socket
        if not self.is_on or peer is None or peer.family not in (socket.AF_INET, socket.AF_INET6):
            return
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        pause = max(1, LONGEST_SILENCE // 3)
        idle, interval, count = self.idle or pause, self.interval or pause, self.count or 2
        for name, value in (
            ("TCP_KEEPIDLE", idle),
            ("TCP_KEEPALIVE", idle),  # This is its name on macOS.
            ("TCP_KEEPINTVL", interval),
            ("TCP_KEEPCNT", count),
            # The kernel sends no probe while data is unacknowledged, so that case needs its own limit.
            ("TCP_USER_TIMEOUT", self.user_timeout_ms or (idle + interval * count) * 1000),
        ):
            if hasattr(socket, name):
                with suppress(OSError):  # Some sandboxes name an option that they don't have.
                    peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
