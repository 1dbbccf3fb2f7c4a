"""Serve the dashboard by itself."""

import asyncio
import secrets
import socket
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import anyio
import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request

from queuety_async.app import Queuety
from queuety_async.dashboard.application import Dashboard
from queuety_async.errors import InvalidDefinition
from queuety_async.values.units import whole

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
    password: str | None = None,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Open `app` and serve its dashboard until cancelled. `on_ready` gets the URL; port 0 picks a free one.

    Browsers ask for `password`, under any user name. Without one, `host` must be a loopback address.
    """
    name = f"[{host}]" if ":" in host else host.lower()
    authorize = _by_password(password) if password else _by_host(name)
    dashboard = Dashboard(app, authorize=authorize, actions=actions)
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
    port = whole(port, "port", minimum=0, maximum=65535)
    with _listen(host, port, only_loopback=not password) as listener:
        port = listener.getsockname()[1]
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


def _by_host(name: str) -> Callable[[Request], bool]:
    """Another site must not get in by pointing a name of its own at this machine."""

    def check(request: Request) -> bool:
        asked = request.headers.get("host", "").lower()
        if not {asked, asked.rpartition(":")[0]} & {name, *LOOPBACK_NAMES}:
            raise HTTPException(400, f"This dashboard answers only as {name} or localhost.")
        return True

    return check


def _by_password(password: str) -> Callable[[Request], bool]:
    def check(request: Request) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        with suppress(ValueError):
            given = b64decode(credentials).partition(b":")[2]
            if scheme.lower() == "basic" and secrets.compare_digest(given, password.encode()):
                return True
        challenge = {"WWW-Authenticate": 'Basic realm="Queuety", charset="UTF-8"'}
        raise HTTPException(401, "This dashboard needs its password.", challenge)

    return check


def _listen(host: str, port: int, *, only_loopback: bool) -> socket.socket:
    if not host:
        raise InvalidDefinition("The dashboard's host is empty. Give an address, such as 127.0.0.1.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        *_, address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0]
        if only_loopback and not ip_address(address[0]).is_loopback:
            raise InvalidDefinition(
                f"On {host}, other machines could see every payload, so the dashboard needs a password: "
                "QUEUETY_DASHBOARD_PASSWORD for the command, or password= for serve()."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InvalidDefinition(
            f"The dashboard can't listen on {host}:{port}: {error.strerror}. Choose another host or port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
