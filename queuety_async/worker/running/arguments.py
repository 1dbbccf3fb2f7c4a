"""Work out what a handler is called with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from queuety_async.durable.function import Durable
from queuety_async.errors import Abort, DatabaseUnavailable, InvalidDefinition, InvalidPayload, RetryLater
from queuety_async.jobs.versions import (
    has_other_version,
    leave_if_another_reads_more,
    leave_step_if_another_reads_more,
    may_fit_other_version,
    needs_other_version,
)
from queuety_async.machines.state import Event
from queuety_async.spend.charges import job_was_lost
from queuety_async.values import codec
from queuety_async.values.shapes import drops_nested_fields
from queuety_async.worker.running.attempt import Attempt, ClaimedStep
from queuety_async.worker.running.context import JobContext
from queuety_async.worker.running.services import Services
from queuety_async.worker.running.tree_costs import count_in_trees
from queuety_async.workflows.building.step_handler import (
    RESERVED_OUTPUT,
    SECOND_PARAMETER,
    AnyStep,
    StepHandler,
)
from queuety_async.workflows.engine.run import read_progress

READ_PAYLOAD = "SELECT queuety.read_payload($1)"
READ_STATE = "SELECT queuety.read_state($1)"


async def bind_arguments(attempt: Attempt, context: JobContext, services: Services) -> Callable[[], Any]:
    """The handler's function with its arguments. What fits no version of the handler raises `Abort`."""
    job, handler = attempt.job, attempt.handler
    payload = job.payload or ""
    try:
        if job.owner is not None and job.owner["must_count"]:
            await count_in_trees(services.session, job.id)
        payload = payload or await _load(services, READ_PAYLOAD, job.id, attempt)
        if isinstance(handler, Durable):
            if handler.signature.may_drop_fields and _is_new_body(attempt):
                await _check_fields(attempt, await read_state(attempt, services), services)
            return partial(services.bodies.handle, attempt, context)
        if attempt.step is not None and attempt.step.role != "call":
            return partial(
                handler.function, *await _of_step(attempt, attempt.step, payload, context, services)
            )
        if handler.loads_arguments:
            return partial(handler.function, **await handler.job_arguments(payload))
        arguments = handler.signature.decode_arguments(payload)
        # Arguments that encode back to the payload have lost nothing, and that is quick to see.
        if handler.signature.may_drop_fields and not codec.encodes_back(arguments, payload):
            await _check_fields(attempt, payload, services)
        return partial(handler.function, **arguments)
    except InvalidPayload as error:
        raise await _after_misfit(attempt, payload, error, services) from None
    except InvalidDefinition as error:
        raise Abort(str(error)) from None
    except DatabaseUnavailable:
        raise RetryLater(1) from None


def _is_new_body(attempt: Attempt) -> bool:
    """A body that has begun, or is being cancelled, must not wait for a version that may have gone."""
    body = None if attempt.run is None else read_progress(attempt.run.progress).body
    return body is not None and body.began_at is None and body.cancel_reason is None


async def _check_fields(attempt: Attempt, payload: str, services: Services) -> None:
    handler = attempt.handler
    await leave_if_another_reads_more(services.session, handler.name, handler.signature, payload)


async def _after_misfit(
    attempt: Attempt, payload: str, error: InvalidPayload, services: Services
) -> Exception:
    """What becomes of a job that doesn't fit this worker's version of its handler."""
    session, name, own = services.session, attempt.handler.name, attempt.handler.signature
    try:
        if attempt.step is None or attempt.step.role == "call":
            may_fit = await may_fit_other_version(session, name, own, payload)
        else:
            may_fit = await has_other_version(session, name, own)
    except DatabaseUnavailable:
        return RetryLater(1)
    if may_fit:
        return needs_other_version(name, str(error))
    return Abort(str(error))


async def _of_step(
    attempt: Attempt, step: ClaimedStep, payload: str, context: JobContext, services: Services
) -> list[Any]:
    handler = attempt.handler
    if not isinstance(handler, StepHandler):
        raise InvalidDefinition(f"The handler {handler.name!r} is a job here, but a step in its run.")
    if attempt.run is not None:
        state = handler.read_state(await read_state(attempt, services))
    else:
        state = await _state_of_branch(attempt, handler, step.role, context, services)
    if handler.signature.may_drop_fields:
        await _check_fields_of_step(attempt, handler, step.role, payload, services)
    if step.role == "action":
        return [state, msgspec.json.decode(payload, type=Event)]
    if step.role == "undo":
        context.error = codec.decode(payload)
    return [state, handler.read_second(payload)] if step.role in SECOND_PARAMETER else [state]


async def _check_fields_of_step(
    attempt: Attempt, handler: AnyStep, role: str, payload: str, services: Services
) -> None:
    """A step's output replaces whole values of the state, so it would lose the fields that it can't read.

    The keys of the state, or of an aggregate, are there whether or not a step reads them. A branch or an
    undo never writes the state.
    """
    own = handler.signature
    state, second = [*own.inspected.parameters, ""][:2]
    shapes = {name: parameter.shape for name, parameter in own.interface.parameters.items()}
    arguments = {}
    if role in RESERVED_OUTPUT and drops_nested_fields(shapes.get(state, [])):
        arguments[state] = codec.decode(await read_state(attempt, services))
    if role == "reducer" and drops_nested_fields(shapes.get(second, [])):
        arguments[second] = codec.decode(payload)
    kept = {f"{name}.{key}" for name, value in arguments.items() for key in value}
    if role == "branch" and shapes.get(second):
        arguments[second] = codec.decode(payload)
    await leave_step_if_another_reads_more(
        services.session, attempt.job.id, handler.name, own, arguments, kept
    )


async def read_state(attempt: Attempt, services: Services) -> str:
    """The state of the attempt's run. The claim has brought it, unless it is large."""
    run, step = attempt.run, attempt.step
    assert run is not None and step is not None
    run.state = run.state or await _load(services, READ_STATE, step.run_id, attempt)
    return run.state


async def _state_of_branch(
    attempt: Attempt, handler: AnyStep, role: str, context: JobContext, services: Services
) -> Any:
    fan_out = attempt.fan_out
    assert fan_out is not None
    if fan_out.state is None and not await services.fan_outs.load(fan_out):
        raise RetryLater(0.1)  # The run has moved on, and so has cancelled this job.
    assert fan_out.state is not None and fan_out.text is not None
    context.trace = fan_out.trace
    context.inherit(fan_out.account, fan_out.tags)
    return fan_out.state.for_branch(handler) if role == "branch" else handler.read_state(fan_out.text)


async def _load(services: Services, sql: str, id: int, attempt: Attempt) -> str:
    for (text,) in await services.fetch(sql, id):
        return str(text)
    raise job_was_lost(attempt.job.id)
