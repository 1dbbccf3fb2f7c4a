"""What an operator can do from a page. Each action answers with a sentence that says what it did."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias
from urllib.parse import parse_qsl

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from queuety_async.app import Queuety
from queuety_async.dashboard.fields import optional_number, required_number
from queuety_async.errors import InvalidPayload, InvalidTransition, NotFound
from queuety_async.jobs.options import one_of
from queuety_async.limits.scopes import ScopeKind
from queuety_async.monitoring import Monitor
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import LIMITS

Form: TypeAlias = dict[str, str]

LARGEST_FORM = 2**20
PAST = {"retry": "retried", "cancel": "cancelled", "pause": "paused", "resume": "resumed"}


class Actions:
    def __init__(self, app: Queuety) -> None:
        self._app = app

    def routes(self) -> list[Route]:
        return [
            _route("/jobs/{id}/{verb}", self._job),
            _route("/workflows/{id}/{verb}", self._workflow),
            _route("/machines/{id}/{verb}", self._machine),
            _route("/budgets/{verb}", self._scope),
        ]

    async def _job(self, verb: str, form: Form) -> str:
        job = self._app.jobs.get(required_number(form["id"], "A job's id"))
        await _plain(job, verb, ("retry", "cancel"))
        return f"Job {job.id} was {PAST[verb]}."

    async def _workflow(self, verb: str, form: Form) -> str:
        run = self._app.workflows.get(required_number(form["id"], "A run's id"))
        if verb == "signal":
            await run.signal(form.get("name", "").strip(), _payload(form))
            return f"The signal was sent to run {run.id}."
        if verb == "limit":
            name = one_of(form.get("name", ""), "the limit", LIMITS)
            limit: dict[str, Any] = {name: optional_number(form.get("value"), name)}
            await run.set_limits(**limit)
            return f"{name} of run {run.id} is now {'unset' if limit[name] is None else limit[name]}."
        await _plain(run, verb, tuple(PAST))
        return f"Run {run.id} was {PAST[verb]}."

    async def _machine(self, verb: str, form: Form) -> str:
        machine = self._app.machines.get(required_number(form["id"], "A machine's id"))
        if verb == "signal":
            await machine.send(form.get("name", "").strip(), _payload(form))
            return f"The event was sent to machine {machine.id}."
        await _plain(machine, verb, ("cancel",))
        return f"Machine {machine.id} was cancelled."

    async def _scope(self, verb: str, form: Form) -> str:
        is_queue = one_of(form.get("kind", ""), "kind", ("queue", "group")) == "queue"
        kind: ScopeKind = "queue" if is_queue else "group"
        scopes = self._app.queues if is_queue else self._app.groups
        name = form.get("name") or form.get("typed_name", "").strip()
        if verb == "set":
            units = optional_number(form.get("units"), "A budget")
            await scopes.set_budget(name, units)
            return f"The budget of {kind} {name} is now {'as declared' if units is None else units}."
        await _plain(scopes, verb, ("pause", "resume"), name)
        if verb == "resume" and await Monitor(self._app).is_paused(kind, name):
            raise InvalidTransition(f"The {kind} {name} is paused by a pattern. Resume the pattern.")
        return f"The {kind} {name} was {PAST[verb]}."


def _route(path: str, act: Callable[[str, Form], Awaitable[str]]) -> Route:
    async def endpoint(request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > LARGEST_FORM:
                raise HTTPException(413, "The form is larger than 1 MiB. Send it with the command line.")
        try:
            form = dict(parse_qsl(body.decode(), errors="strict"))
        except UnicodeDecodeError as error:
            raise InvalidPayload("The form is not UTF-8.") from error
        return PlainTextResponse(await act(request.path_params["verb"], form | request.path_params))

    return Route(path, endpoint, methods=["POST"])


async def _plain(target: object, verb: str, verbs: tuple[str, ...], *args: str) -> None:
    if verb not in verbs:
        raise NotFound("There is no such action.")
    await getattr(target, verb)(*args)


def _payload(form: Form) -> object:
    try:
        return codec.decode(form.get("payload", "").strip() or "{}")
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidPayload(f"The payload is not valid JSON: {error}.") from error
