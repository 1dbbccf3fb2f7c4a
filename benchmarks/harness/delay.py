"""A proxy, in a process of its own, that lengthens each round trip to the local PostgreSQL.

It uses threads, because an event loop's timers are no finer than a millisecond.
"""

import socket
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qsl, urlencode, urlsplit

from benchmarks.harness.child import child


@asynccontextmanager
async def delayed(dsn: str, milliseconds: float) -> AsyncIterator[str]:
    """A DSN for the same database, `milliseconds` further away there and back."""
    if not milliseconds:
        yield dsn
        return
    url = urlsplit(dsn)
    query = dict(parse_qsl(url.query))
    name = f".s.PGSQL.{query['port']}"
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # TMPDIR may be too long for a socket.
        async with child(__name__) as proxy:
            await proxy.call("listen", f"{directory}/{name}", f"{query['host']}/{name}", milliseconds / 1000)
            yield url._replace(query=urlencode({**query, "host": directory})).geturl()


async def listen(path: str, server_path: str, seconds: float) -> None:
    listener = socket.create_server(path, family=socket.AF_UNIX)
    threading.Thread(target=_accept, args=(listener, server_path, seconds)).start()


def _accept(listener: socket.socket, server_path: str, seconds: float) -> None:
    while True:
        client, _ = listener.accept()
        server = socket.socket(socket.AF_UNIX)
        server.connect(server_path)
        for direction in ((client, server, seconds), (server, client, 0)):
            threading.Thread(target=_relay, args=direction).start()


def _relay(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 18):
            if seconds:
                time.sleep(seconds)
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
