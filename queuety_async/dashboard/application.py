"""The dashboard as an ASGI app: who may enter, and what every response carries."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from queuety_async.app import Queuety
from queuety_async.dashboard.actions import action_routes
from queuety_async.dashboard.pages import page_routes
from queuety_async.dashboard.rendering import Renderer
from queuety_async.errors import DatabaseUnavailable, InvalidDefinition, NotFound, QueuetyError

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
STATUSES = {NotFound: 404, DatabaseUnavailable: 503, ValueError: 400}


class Dashboard:
    """An ASGI app that mounts under any path of an application in which `app` is open.

    Args:
        authorize: Called with every request, and may be async. Unless it returns true, the answer is
            403. It may raise Starlette's `HTTPException` instead, to ask for a password or redirect.
        actions: Whether those who are let in can also retry, cancel, signal, pause and set budgets.
    """

    def __init__(
        self, app: Queuety, *, authorize: Callable[[Request], bool | Awaitable[bool]], actions: bool = False
    ) -> None:
        if not callable(authorize):
            raise InvalidDefinition("authorize must be a function that takes a request and returns a bool.")
        if not isinstance(actions, bool):
            raise InvalidDefinition(f"actions must be True or False, not {actions!r}.")
        self._app = app
        self._authorize = authorize
        self._has_actions = actions
        self.why_closed: str | None = None
        """What pages say while the app is not open, if `serve` knows the reason."""
        self._renderer = Renderer(app, has_actions=actions)
        routes = [
            *page_routes(app, self._renderer),
            *action_routes(app),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
            Route("/{rest:path}", _no_such_page, methods=["GET", "POST"]),
        ]
        self._router = Router(routes, lifespan=self._lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router(scope, receive, send)  # a lifespan, or a WebSocket that it closes
            return

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        scope = _with_whole_path(scope)
        request = Request(dict(scope))
        response: Response
        try:
            await self._admit(request)
            await self._router(scope, receive, send_guarded)
            return
        except HTTPException as refusal:
            response = PlainTextResponse(str(refusal.detail), refusal.status_code, refusal.headers)
        except QueuetyError as error:
            status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 409)
            message = (self.why_closed or str(error)) if status == 503 else str(error)
            response = (
                PlainTextResponse(message, status)
                if request.method == "POST"
                else self._renderer.page(request, "error", status, message=message, code=status)
            )
        await response(scope, receive, send_guarded)

    async def _admit(self, request: Request) -> None:
        verdict = self._authorize(request)
        if not (await verdict if inspect.isawaitable(verdict) else verdict):
            raise HTTPException(403, "You are not allowed to see this dashboard.")
        if request.method in ("GET", "HEAD"):
            return
        if not self._has_actions:
            raise HTTPException(403, "This dashboard is read-only.")
        if not _is_same_origin(request):
            raise HTTPException(403, "An action must come from the dashboard's own pages.")

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self._app:
            yield


def _with_whole_path(scope: Scope) -> Scope:
    """FastAPI adds a proxy's prefix to `root_path` but not to `path`, and routing needs it in both."""
    path = scope["path"]
    if path.startswith(scope.get("root_path", "")):
        return scope
    return {**scope, "path": scope.get("app_root_path", "") + path}


def _is_same_origin(request: Request) -> bool:
    """No page can forge either header. Browsers send the first only to HTTPS and loopback addresses."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    try:
        return urlsplit(request.headers.get("origin", "")).netloc == (request.headers.get("host") or None)
    except ValueError:
        return False


async def _no_such_page(_: Request) -> Response:
    raise NotFound("There is no such page.")
