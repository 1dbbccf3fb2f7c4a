"""Read each form that a page can send, and hand it to its operation.

A form's field `seen` holds the state that its page showed, and `once` is a key that stays the same while
the browser has had no answer.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias
from urllib.parse import parse_qsl

from msgspec import UNSET, UnsetType
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from queuety_async.app import Queuety
from queuety_async.dashboard.fields import Fields
from queuety_async.dashboard.filters import read_many
from queuety_async.errors import InvalidPayload
from queuety_async.monitoring.run_limits import RUN_LIMITS
from queuety_async.operations import accounts, jobs, runs, schedules, signals
from queuety_async.operations.result import ActionResult
from queuety_async.operations.scopes import Scope, read_rate
from queuety_async.spend.allowance import PERIODS, Allowance
from queuety_async.workflows.handle import RunHandle

Action: TypeAlias = Callable[[Queuety, Fields], Awaitable[ActionResult[Any]]]

LARGEST_FORM = 2**20
ACTIONS: dict[str, Action] = {}


def action(path: str) -> Callable[[Action], Action]:
    def add(function: Action) -> Action:
        ACTIONS[path] = function
        return function

    return add


def action_routes(app: Queuety) -> list[Route]:
    def route(path: str, act: Action) -> Route:
        async def endpoint(request: Request) -> Response:
            result = await act(app, await _read_form(request))
            # A page shows 202 as a warning, and keeps what was typed.
            if result.warning:
                return PlainTextResponse(f"{result.text} {result.warning}", 202)
            return PlainTextResponse(result.text)

        return Route(path, endpoint, methods=["POST"])

    return [route(path, act) for path, act in ACTIONS.items()]


async def _read_form(request: Request) -> Fields:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_FORM:
            raise HTTPException(413, "The form is larger than 1 MiB. Send it with the command line.")
    try:
        form = dict(parse_qsl(body.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeDecodeError as error:
        raise InvalidPayload("The form is not UTF-8.") from error
    return Fields(form | request.path_params)


# This comes first, because the paths of single runs would match it too.
@action("/all/{section}/{verb}")
async def act_on_many(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await read_many(app, form).apply(
        seen=form.number("seen", "The count"), descendants="descendants" in form
    )


@action("/jobs/{id}/retry")
async def retry_job(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await jobs.retry(app, _id(form), seen=form.moment("seen", "The time") or UNSET)


@action("/jobs/{id}/cancel")
async def cancel_job(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await jobs.cancel(app, _id(form), seen=form.moment("seen", "The time") or UNSET)


@action("/workflows/{id}/pause")
async def pause_run(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await runs.pause(app.workflows.get(_id(form)))


@action("/workflows/{id}/resume")
async def resume_run(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await runs.resume(app.workflows.get(_id(form)))


@action("/workflows/{id}/retry")
async def retry_run(app: Queuety, form: Fields) -> ActionResult[Any]:
    limits = {_limit_name(form): _limit_value(form)} if "name" in form else None
    return await runs.retry(
        app.workflows.get(_id(form)), limits, seen=form.moment("seen", "The time") or UNSET
    )


@action("/{section}/{id}/cancel")
async def cancel_run(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await runs.cancel(app, _run(app, form), descendants="descendants" in form)


@action("/{section}/{id}/limit")
async def set_limit(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await _change_limit(app, form, _limit_value(form))


@action("/{section}/{id}/remove-limit")
async def remove_limit(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await _change_limit(app, form, None)


@action("/workflows/{id}/signal")
async def send_signal(app: Queuety, form: Fields) -> ActionResult[Any]:
    name, payload = form.required_name("name", "The signal's name"), form.json("payload", "The payload")
    return await signals.signal(app, _id(form), name, payload, form.text("once"))


@action("/machines/{id}/signal")
async def send_event(app: Queuety, form: Fields) -> ActionResult[Any]:
    name, payload = form.required_name("name", "The event's name"), form.json("payload", "The payload")
    return await signals.send(
        app, _id(form), name, payload, form.text("once"), seen=form.exact("seen") or UNSET
    )


@action("/budgets/set")
async def set_budget(app: Queuety, form: Fields) -> ActionResult[Any]:
    units = form.required_number("units", "The budget", minimum=1)
    return await _scope(app, form).set_budget(units, seen=_seen_number(form))


@action("/budgets/unset")
async def unset_budget(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await _scope(app, form).unset_budget(seen=_seen_number(form))


@action("/budgets/set-rate")
async def set_rate(app: Queuety, form: Fields) -> ActionResult[Any]:
    rates = re.split(r"\s+and\s+", form.required_name("rates", "The rate"), flags=re.IGNORECASE)
    return await _scope(app, form).set_rates(
        [read_rate(rate) for rate in rates], seen=form.exact("seen") or UNSET
    )


@action("/budgets/unset-rate")
async def unset_rate(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await _scope(app, form).unset_rate(seen=form.exact("seen") or UNSET)


@action("/budgets/pause")
async def pause_scope(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await _scope(app, form).pause()


@action("/budgets/resume")
async def resume_scope(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await _scope(app, form).resume()


@action("/accounts/set-allowance")
async def set_allowance(app: Queuety, form: Fields) -> ActionResult[Any]:
    amount = form.required_number("amount", "The allowance")
    per: Any = form.required_choice("per", "The period", [*PERIODS, "ever"])
    allowance = Allowance(amount, None if per == "ever" else per, form.text("timezone") or "UTC")
    return await accounts.set_allowance(app, _name(form), allowance, seen=_seen_number(form))


@action("/accounts/unset-allowance")
async def unset_allowance(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await accounts.unset_allowance(app, _name(form), seen=_seen_number(form))


@action("/accounts/credit")
async def credit(app: Queuety, form: Fields) -> ActionResult[Any]:
    amount = form.required_number("amount", "The credit", minimum=1)
    return await accounts.credit(app, _name(form), amount, form.text("once"))


@action("/schedules/pause")
async def pause_schedule(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await schedules.pause(app, _name(form))


@action("/schedules/resume")
async def resume_schedule(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await schedules.resume(app, _name(form))


@action("/schedules/remove")
async def remove_schedule(app: Queuety, form: Fields) -> ActionResult[Any]:
    return await schedules.remove(app, _name(form))


def _name(form: Fields) -> str:
    return form.exact("name") or form.required_name("typed_name", "The name")


def _id(form: Fields) -> int:
    return form.required_number("id", "The id")


def _seen_number(form: Fields) -> int | UnsetType | None:
    """A blank field means that the page showed no limit."""
    return form.number("seen", "The limit that was shown") if "seen" in form else UNSET


def _run(app: Queuety, form: Fields) -> RunHandle[Any]:
    is_machine = form.required_choice("section", "The kind of run", ("workflows", "machines")) == "machines"
    return (app.machines if is_machine else app.workflows).get(_id(form))


def _limit_name(form: Fields) -> str:
    return form.required_choice("name", "The limit", tuple(RUN_LIMITS))


def _limit_value(form: Fields) -> int:
    return form.required_number("value", "The new limit")


async def _change_limit(app: Queuety, form: Fields, limit: int | None) -> ActionResult[Any]:
    name, seen = _limit_name(form), _seen_number(form)
    return await runs.set_limits(_run(app, form), {name: limit}, seen=None if seen is UNSET else {name: seen})


def _scope(app: Queuety, form: Fields) -> Scope:
    is_queue = form.required_choice("kind", "The kind", ("queue", "group")) == "queue"
    return Scope(app, "queue" if is_queue else "group", _name(form))
