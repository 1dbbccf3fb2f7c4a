"""Serve the dashboard by itself."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import anyio
import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request

from queuety_async.app import Queuety
from queuety_async.dashboard.application import Dashboard
from queuety_async.errors import InvalidDefinition
from queuety_async.units import whole

log = logging.getLogger("queuety")

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the program that calls `serve`."""
        yield


async def serve(
    app: Queuety,
    host: str = "127.0.0.1",
    port: int = 8765,
    *,
    actions: bool = False,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Open `app` and serve its dashboard until cancelled. `on_ready` gets the URL; port 0 picks a free one.

    There is no login. It answers only to `host` and to loopback names, so that another site can't reach
    it by pointing a name of its own at this machine.
    """
    name = f"[{host}]" if ":" in host else host.lower()

    def check_host(request: Request) -> bool:
        asked = request.headers.get("host", "").lower()
        if not {asked, asked.rpartition(":")[0]} & {name, *LOOPBACK_NAMES}:
            raise HTTPException(400, f"This dashboard answers only as {name} or localhost.")
        return True

    dashboard = Dashboard(app, authorize=check_host, actions=actions)
    server = _Server(
        uvicorn.Config(
            dashboard,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
    )
    with _listen(host, whole(port, "port", minimum=0, maximum=65535)) as listener:
        address, port = listener.getsockname()[:2]
        if not ip_address(address).is_loopback:
            log.warning("The dashboard has no login, and is open to all who can reach %s:%s.", name, port)
        async with app:
            serving = asyncio.create_task(server.serve([listener]))
            try:
                if on_ready is not None:
                    on_ready(f"http://{name}:{port}/")
                await asyncio.shield(serving)
            finally:
                server.should_exit = True
                with anyio.CancelScope(shield=True):
                    await serving


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise InvalidDefinition("The dashboard's host is empty. Give an address, such as 127.0.0.1.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InvalidDefinition(
            f"The dashboard can't listen on {host}:{port}: {error.strerror}. Choose another host or port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
