"""Restate. It has a server of its own in place of PostgreSQL, and that pushes work to a service.

So it has no backlog to work off. Callers ask its ingress for a run, and are answered when the run has ended.
"""

import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import restate
from granian.constants import HTTPModes, Interfaces
from granian.server.embed.asyncio import Server

from benchmarks.harness.ledger import WrongResult, ledger
from benchmarks.harness.ports import free_port
from benchmarks.peers.interface import STEPS, Settings

[PROGRAM] = Path(sys.prefix).glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
HOST = "127.0.0.1"
CONFIGURATION = """
listen-mode = "tcp"
bind-ip = "{host}"
advertised-host = "{host}"
bind-port = {fabric}
disable-telemetry = true
disable-prometheus = true
log-filter = "error,octocrab=off"
rocksdb-perf-level = "disable"
default-num-partitions = {partitions}
[ingress]
bind-address = "{host}:{ingress}"
[admin]
bind-address = "{host}:{admin}"
disable-web-ui = true
[worker]
max-command-batch-size = {batch}
[networking]
disable-compression = true
"""

service = restate.Service("benchmark")


async def _record(key: int) -> int:
    ledger.record(key)
    return key


@service.handler()
async def pipeline(context: restate.Context, first: int) -> None:
    for key in range(first, first + STEPS):
        await context.run_typed("step", _record, key=key)


async def work(port: str, settings: Settings) -> None:
    await Server(
        restate.app([service]),
        address=HOST,
        port=int(port),
        interface=Interfaces.ASGINL,
        http=HTTPModes.http2,
        websockets=False,
        backlog=4096,
        log_enabled=False,
    ).serve()


class Caller:
    """One HTTP connection. A client library would take a good part of the CPU that the server needs."""

    def __init__(self, replies: asyncio.StreamReader, requests: asyncio.StreamWriter) -> None:
        self._replies, self._requests = replies, requests

    async def post(self, path: str, value: object) -> None:
        body = json.dumps(value)
        head = f"Host: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        self._requests.write(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        status, *lines = (await self._replies.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines if line)
        reply = await self._replies.readexactly(int(headers["content-length"]))
        if not status.split()[1].startswith("2"):
            raise WrongResult(f"Restate answered {path} with {status}: {reply.decode()}")

    async def run(self, first: int) -> None:
        await self.post("/benchmark/pipeline", first)


@asynccontextmanager
async def caller(port: int) -> AsyncIterator[Caller]:
    replies, requests = await asyncio.open_connection(HOST, port)
    try:
        yield Caller(replies, requests)
    finally:
        requests.close()


@asynccontextmanager
async def server(service_port: int, settings: Settings) -> AsyncIterator[int]:
    """The port of the ingress of a new server, which knows the service and has its partitions running."""
    ports = {name: free_port() for name in ("fabric", "ingress", "admin")}
    with tempfile.TemporaryDirectory(prefix="queuety-restate-", dir="/tmp") as directory:
        file = Path(directory, "restate.toml")
        await asyncio.to_thread(file.write_text, CONFIGURATION.format(host=HOST, **ports, **settings))
        # This process can exit with no clean-up, and the server must not outlive it.
        command = ["setpriv", "--pdeathsig=KILL", PROGRAM, "--no-logo", f"--config-file={file}"]
        process = await asyncio.create_subprocess_exec(*command, cwd=directory)
        try:
            await _post_when_up(ports["admin"], "/deployments", {"uri": f"http://{HOST}:{service_port}"})
            for _ in range(8 * settings["partitions"]):
                await _post_when_up(ports["ingress"], "/benchmark/ready", None)
            yield ports["ingress"]
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@service.handler()
async def ready(context: restate.Context, _: object) -> None:
    """An answer from this shows that a partition has started."""


async def _post_when_up(port: int, path: str, value: object) -> None:
    deadline = asyncio.get_running_loop().time() + 30
    while True:
        try:
            async with caller(port) as connection:
                return await connection.post(path, value)
        except (OSError, WrongResult):
            if asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(0.1)
