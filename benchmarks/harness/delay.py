"""A proxy, in a process of its own, that lengthens each round trip to the local PostgreSQL.

It uses threads, because an event loop's timers are no finer than a millisecond.
"""

import socket
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from benchmarks.harness.child import child

PORT = 5432  # It only names the proxy's socket.

Address = str | list[Any]
"""The path of a Unix socket, or a host and a port."""


@asynccontextmanager
async def delayed(dsn: str, milliseconds: float) -> AsyncIterator[str]:
    """A DSN for the same database, `milliseconds` further away there and back."""
    if not milliseconds:
        yield dsn
        return
    url = urlsplit(dsn)
    query = dict(parse_qsl(url.query))
    server = [url.hostname, url.port] if url.hostname else f"{query['host']}/.s.PGSQL.{query['port']}"
    login = url.netloc.rpartition("@")[0]
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # TMPDIR may be too long for a socket.
        async with child(__name__) as proxy:
            await proxy.call("listen", f"{directory}/.s.PGSQL.{PORT}", server, milliseconds / 1000)
            yield url._replace(
                netloc=f"{login}@", query=urlencode({"host": directory, "port": PORT})
            ).geturl()


async def listen(path: str, server: Address, seconds: float) -> None:
    listener = socket.create_server(path, family=socket.AF_UNIX)
    threading.Thread(target=_accept, args=(listener, server, seconds)).start()


def _accept(listener: socket.socket, address: Address, seconds: float) -> None:
    while True:
        client, _ = listener.accept()
        server = _connect(address)
        for direction in ((client, server, seconds), (server, client, 0)):
            threading.Thread(target=_relay, args=direction).start()


def _connect(address: Address) -> socket.socket:
    if isinstance(address, str):
        server = socket.socket(socket.AF_UNIX)
        server.connect(address)
    else:
        server = socket.create_connection(tuple(address))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server


def _relay(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            if seconds:
                time.sleep(seconds)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
