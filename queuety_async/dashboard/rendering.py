"""Turn a template and its values into a page."""

from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from queuety_async.app import Queuety
from queuety_async.dashboard.formats import FILTERS


class Renderer:
    def __init__(self, app: Queuety, *, has_actions: bool) -> None:
        self._app = app
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("queuety_async.dashboard"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.filters.update(FILTERS)
        self._templates.globals["has_actions"] = has_actions

    def page(
        self,
        request: Request,
        template: str,
        status: int = 200,
        /,
        now: datetime | None = None,
        problem: str | None = None,
        **values: Any,
    ) -> HTMLResponse:
        root = quote(request.scope.get("root_path", "").rstrip("/"))

        def url(path: str, /, **query: object) -> str:
            given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
            return f"{root}/{path}{'?' if given else ''}{given}"

        html = self._templates.get_template(f"{template}.html").render(
            values, url=url, now=now, problem=problem, schema=self._app.db.settings.schema
        )
        return HTMLResponse(html, status)
