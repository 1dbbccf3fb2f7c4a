"""What each page reads."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from queuety_async.app import Queuety
from queuety_async.dashboard import excerpts
from queuety_async.dashboard.charts import COLUMNS, PERIODS, charts
from queuety_async.dashboard.fields import optional_number, required_number
from queuety_async.dashboard.picture import draw
from queuety_async.dashboard.rendering import Renderer
from queuety_async.errors import InvalidPayload, NotFound
from queuety_async.jobs.options import one_of
from queuety_async.jobs.status import JobState
from queuety_async.machines.handle import MachinePhase, MachineStatus
from queuety_async.monitoring import BudgetUsage, Count, Diagram, Monitor
from queuety_async.workflows.catalog import Runs
from queuety_async.workflows.engine.definition import LIMITS
from queuety_async.workflows.status import WorkflowState

Values: TypeAlias = dict[str, Any]

PAGE = 50
RELATED = 12
"""How many of its jobs and of its children a run's page lists."""


class Pages:
    def __init__(self, app: Queuety, renderer: Renderer) -> None:
        self._app = app
        self._monitor = Monitor(app)
        self._renderer = renderer

    def routes(self) -> list[Route]:
        return [
            self._route("/", "overview", self._overview),
            self._route("/budgets", "budgets", self._budgets),
            self._route("/waiting", "waiting", self._waiting),
            self._route("/jobs", "jobs", self._jobs),
            self._route("/jobs/{id}", "job", self._job),
            self._route("/workflows", "runs", self._workflows),
            self._route("/machines", "runs", self._machines),
            self._route("/runs/{id}", "run", self._run),
            self._route("/schedules", "schedules", self._schedules),
            self._route("/workers", "workers", self._workers),
            self._route("/handlers", "handlers", self._handlers),
        ]

    def _route(self, path: str, template: str, read: Callable[[Request], Awaitable[Values]]) -> Route:
        async def endpoint(request: Request) -> Response:
            values = {"now": await self._monitor.now()} | await read(request)
            return self._renderer.page(request, template, **values)

        return Route(path, endpoint)

    async def _overview(self, request: Request) -> Values:
        queues = await self._monitor.queues()
        return await self._charts(request) | {
            "queues": queues,
            "pending": sum((queue.pending for queue in queues), Count(0)),
            "scheduled": sum((queue.scheduled for queue in queues), Count(0)),
            "buried": sum((queue.buried for queue in queues), Count(0)),
            "budgets": [budget for budget in await self._tightest_first() if _is_limited(budget)],
            "waiting": await self._monitor.waiting(),
            "workers": await self._monitor.workers(),
        }

    async def _budgets(self, request: Request) -> Values:
        query = _query(request, "name")
        found = [b for b in await self._tightest_first() if (query["name"] or "").lower() in b.name.lower()]
        skip = optional_number(request.query_params.get("skip"), "skip") or 0
        more = skip + PAGE if len(found) > skip + PAGE else None
        return {"query": query, "budgets": found[skip : skip + PAGE], "total": len(found), "more": more}

    async def _waiting(self, _: Request) -> Values:
        return {"waiting": await self._monitor.waiting()}

    async def _jobs(self, request: Request) -> Values:
        query = _query(request, "id", "status", "name", "queue", "group", "run")
        if (job_id := optional_number(query["id"], "A job's id")) is not None:
            rows = await self._app.jobs.list(before=job_id + 1, limit=1)
            rows = [job for job in rows if job.id == job_id]
        else:
            rows = await self._app.jobs.list(
                status=query["status"] and query["status"].lower(),
                name=query["name"],
                queue=query["queue"],
                concurrency_group=query["group"],
                workflow_id=optional_number(query["run"], "A run's id"),
                before=optional_number(request.query_params.get("before"), "before"),
                limit=PAGE + 1,
            )
        return _paged(rows) | {"query": query, "statuses": list(JobState)}

    async def _job(self, request: Request) -> Values:
        job_id = required_number(request.path_params["id"], "A job's id")
        values = await excerpts.job_values(self._app.db, job_id)
        why = await self._app.jobs.get(job_id).explain()
        for job in await self._app.jobs.list(before=job_id + 1, limit=1):
            if job.id == job_id:
                return {"job": job, "why": why, "texts": values}
        raise NotFound(f"Job {job_id} has just been purged.")

    async def _workflows(self, request: Request) -> Values:
        listed = await _runs(self._app.workflows, request)
        return listed | {"section": "workflows", "statuses": list(WorkflowState)}

    async def _machines(self, request: Request) -> Values:
        listed = await _runs(self._app.machines, request)
        return listed | {"section": "machines", "statuses": list(MachinePhase)}

    async def _run(self, request: Request) -> Values:
        run_id = required_number(request.path_params["id"], "A run's id")
        definition = await self._monitor.definition(run_id)
        catalog: Runs[Any, Any] = self._app.machines if definition.is_machine else self._app.workflows
        found = await _one_run(catalog, run_id)
        if not found:
            raise NotFound(f"Run {run_id} has just been purged.")
        [run] = found
        if isinstance(run, MachineStatus):
            current = definition.positions.get(run.current_state)
        else:
            current = len(definition.steps) if run.current_step is None else run.current_step
        values = await excerpts.run_values(self._app.db, run_id)
        children = [
            *await self._app.workflows.list(parent_id=run_id, limit=RELATED + 1),
            *await self._app.machines.list(parent_id=run_id, limit=RELATED + 1),
        ]
        return values | {
            "run": run,
            "section": "machines" if definition.is_machine else "workflows",
            "picture": draw(Diagram.of(definition), current, run.status, values["visits"]),
            "jobs": _paged(await self._app.jobs.list(workflow_id=run_id, limit=RELATED + 1), RELATED),
            "children": _paged(children, RELATED),
            "limits": LIMITS,
        }

    async def _schedules(self, _: Request) -> Values:
        return {"schedules": await self._app.schedules.list()}

    async def _workers(self, _: Request) -> Values:
        return {"workers": await self._monitor.workers()}

    async def _handlers(self, request: Request) -> Values:
        query = _query(request, "name")
        values = await self._charts(request, query["name"])
        stats = await self._monitor.stats(_seconds(values["period"]))
        handlers = await self._monitor.handlers()
        return values | {"query": query, "handlers": handlers, "stats": {each.name: each for each in stats}}

    async def _charts(self, request: Request, name: str | None = None) -> Values:
        period = one_of(request.query_params.get("period", "1h").lower(), "period", tuple(PERIODS))
        now = await self._monitor.now()
        minutes = await self._monitor.stats(_seconds(period), by="minute", name=name)
        return {
            "period": period,
            "periods": PERIODS,
            "minutes": minutes,
            "charts": charts(minutes, now, period),
        }

    async def _tightest_first(self) -> list[BudgetUsage]:
        return sorted(
            await self._monitor.budgets(),
            key=lambda b: (not b.is_paused, not _is_limited(b), -round(min(b.fullness, 1), 1), b.is_pattern),
        )


def _is_limited(usage: BudgetUsage) -> bool:
    return bool(usage.budget or usage.rate or usage.concurrency_limit or usage.is_paused)


def _seconds(period: str) -> int:
    return (PERIODS[period] * COLUMNS - 1) * 60


def _query(request: Request, *names: str) -> dict[str, str | None]:
    return {name: request.query_params.get(name, "").strip() or None for name in names}


def _paged(rows: list[Any], size: int = PAGE) -> Values:
    return {"rows": rows[:size], "before": rows[size - 1].id if len(rows) > size else None}


async def _one_run(catalog: Runs[Any, Any], run_id: int) -> list[Any]:
    """A list leaves out the state, which `status()` would fetch whole."""
    return [run for run in await catalog.list(before=run_id + 1, limit=1) if run.id == run_id]


async def _runs(catalog: Runs[Any, Any], request: Request) -> Values:
    query = _query(request, "id", "status", "name", "tag", "parent")
    tag, has_value, value = (query["tag"] or "").partition("=")
    if tag and not has_value:
        raise InvalidPayload("Give a tag as name=value, such as tenant=acme.")
    if (run_id := optional_number(query["id"], "A run's id")) is not None:
        rows = await _one_run(catalog, run_id)
    else:
        rows = await catalog.list(
            status=query["status"] and query["status"].lower(),
            name=query["name"],
            tags={tag.strip(): value.strip()} if tag else None,
            parent_id=optional_number(query["parent"], "A parent's id"),
            before=optional_number(request.query_params.get("before"), "before"),
            limit=PAGE + 1,
        )
    return _paged(rows) | {"query": query}
