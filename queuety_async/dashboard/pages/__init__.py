"""What each page reads. A page is a function of a `Visit`, and returns its template's values."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from queuety_async.app import Queuety
from queuety_async.dashboard.pages import jobs, limits, many, money, overview, run, runs
from queuety_async.dashboard.pages.visit import Page, Visit
from queuety_async.dashboard.rendering import Renderer
from queuety_async.monitoring import Monitor

PAGES: dict[str, tuple[str, Page]] = {
    "/": ("overview", overview.overview),
    "/budgets": ("budgets", limits.budgets),
    "/accounts": ("accounts", money.accounts),
    "/account": ("account", money.account),
    "/charges": ("charges", money.charges),
    "/waiting": ("waiting", limits.waiting),
    "/permits": ("permits", limits.permits),
    "/jobs": ("jobs", jobs.jobs),
    "/jobs/{id}": ("job", jobs.job),
    "/workflows": ("runs", runs.workflows),
    "/machines": ("runs", runs.machines),
    "/runs/{id}": ("run", run.run),
    "/runs/{id}/children": ("children", runs.children),
    "/all/{section}/{verb}": ("many", many.many),
    "/schedules": ("schedules", overview.schedules),
    "/workers": ("workers", overview.workers),
    "/handlers": ("handlers", overview.handlers),
}
"""The template and the page of each path."""


def page_routes(app: Queuety, renderer: Renderer) -> list[Route]:
    def route(path: str, template: str, page: Page) -> Route:
        async def endpoint(request: Request) -> Response:
            visit = Visit(app, request, await Monitor(app).now())
            values = await page(visit)
            status = 400 if visit.problem else 200
            return renderer.page(request, template, status, now=visit.now, problem=visit.problem, **values)

        return Route(path, endpoint)

    async def export(request: Request) -> Response:
        return await money.export(Visit(app, request, await Monitor(app).now()))

    return [Route("/charges.csv", export), *(route(path, *each) for path, each in PAGES.items())]
