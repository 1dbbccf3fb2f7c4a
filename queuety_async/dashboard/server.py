"""Serve the dashboard by itself."""

import logging
import secrets
import socket
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from ipaddress import ip_address

import anyio
import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queuety_async.app import Queuety
from queuety_async.dashboard.application import Dashboard
from queuety_async.errors import DatabaseUnavailable, InvalidDefinition, SchemaMismatch
from queuety_async.values.units import whole

log = logging.getLogger("queuety")

OPEN_EVERY = 1
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the program that calls `serve`."""
        yield

    async def serve_until_told(self, listener: socket.socket) -> None:
        """Serve until `should_exit` is set. Cancelling uvicorn would leave its connections open."""
        with anyio.CancelScope(shield=True):
            await self.serve([listener])


async def serve(
    app: Queuety,
    host: str = "127.0.0.1",
    port: int = 8765,
    *,
    actions: bool = False,
    password: str | None = None,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Open `app` and serve its dashboard until cancelled. Port 0 picks a free one.

    The dashboard's link is printed, or else given to `on_ready`. Browsers ask for `password`, under any
    user name. Without one, `host` must be a loopback address, and the link holds a random token.
    """
    name = f"[{host}]" if ":" in host else host.lower()
    site: ASGIApp
    if password:
        query = ""
        site = dashboard = Dashboard(app, authorize=_by_password(password), actions=actions)
    else:
        token = _Token(name)
        query = f"?token={token.secret}"
        dashboard = Dashboard(app, authorize=token.check, actions=actions)
        site = token.remembered_by(dashboard)
    server = _Server(
        uvicorn.Config(
            site,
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
        async with AsyncExitStack() as opened:
            dashboard.why_closed = await _try_to_open(app, opened)
            (on_ready or _print_link)(f"http://{name}:{port}/{query}")
            if dashboard.why_closed:
                log.warning("%s The dashboard waits for that.", dashboard.why_closed)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(server.serve_until_told, listener)
                try:
                    while dashboard.why_closed:
                        await anyio.sleep(OPEN_EVERY)
                        with suppress(DatabaseUnavailable):
                            dashboard.why_closed = await _try_to_open(app, opened)
                    await anyio.sleep_forever()
                finally:
                    server.should_exit = True


async def _try_to_open(app: Queuety, opened: AsyncExitStack) -> str | None:
    """Returns why not, if the schema is not ready. The dashboard may be started before the first worker."""
    try:
        await opened.enter_async_context(app)
    except SchemaMismatch as error:
        return str(error)
    return None


def _print_link(url: str) -> None:
    print(f"The dashboard is at {url}", flush=True)


class _Token:
    """A secret in the dashboard's link, which keeps out the machine's other users."""

    def __init__(self, host_name: str) -> None:
        self.secret = secrets.token_hex(24)
        self._host_name = host_name

    def check(self, request: Request) -> bool:
        # Another site must not get in by pointing a name of its own at this machine.
        asked = request.headers.get("host", "").lower()
        if not {asked, asked.rpartition(":")[0]} & {self._host_name, *LOOPBACK_NAMES}:
            raise HTTPException(400, f"This dashboard answers only as {self._host_name} or localhost.")
        if not self._is_in_link(request) and not self._is(request.cookies.get(_cookie_name(request), "")):
            raise HTTPException(403, "Open the link with a token that the dashboard printed as it started.")
        return True

    def remembered_by(self, dashboard: Dashboard) -> ASGIApp:
        """The dashboard, which now gives the token as a cookie to a browser that opens the link."""

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope)

            async def send_with_cookie(message: Message) -> None:
                if message["type"] == "http.response.start":
                    cookie = f"{_cookie_name(request)}={self.secret}; Path=/; HttpOnly; SameSite=Lax"
                    MutableHeaders(scope=message).append("Set-Cookie", cookie)
                await send(message)

            await dashboard(scope, receive, send_with_cookie if self._is_in_link(request) else send)

        return respond

    def _is_in_link(self, request: Request) -> bool:
        return self._is(request.query_params.get("token", ""))

    def _is(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self.secret.encode())


def _cookie_name(request: Request) -> str:
    """A browser shares cookies between ports, so each dashboard names its cookie for its own."""
    _, port = request.scope["server"]
    return f"queuety-token-{port}"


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
