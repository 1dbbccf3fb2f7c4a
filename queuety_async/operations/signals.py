"""Send signals to runs and events to machines, and say what came of them."""

from typing import Any

from msgspec import UNSET, UnsetType

from queuety_async.app import Queuety
from queuety_async.errors import InvalidTransition
from queuety_async.machines.state import MachineState
from queuety_async.monitoring import Monitor
from queuety_async.operations.result import ActionResult, refuse_if_changed
from queuety_async.operations.runs import now_at
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.status import WorkflowStatus
from queuety_async.workflows.steps import WaitForSignals


def signal_names(definition: Definition) -> list[str]:
    """The signals that any of a workflow's steps waits for."""
    waits = (step for step in definition.steps if isinstance(step, WaitForSignals))
    return list(dict.fromkeys(name for wait in waits for name in wait.signals))


def current_wait(definition: Definition, run: WorkflowStatus) -> WaitForSignals | None:
    if run.status != "waiting_for_signal" or run.current_step is None:
        return None
    step = definition.steps[run.current_step]
    return step if isinstance(step, WaitForSignals) else None


def needs_of(wait: WaitForSignals) -> str:
    """What would end a wait, as a sentence."""
    names = (" and " if wait.mode == "all" else " or ").join(map(repr, wait.signals))
    conditions = []
    if wait.match_payload is not None:
        conditions.append(f"contains {wait.match_payload}")
    if wait.correlation_key is not None:
        conditions.append(f"has the same {wait.correlation_key!r} as the run's state")
    payload = f", with a payload that {' and '.join(conditions)}" if conditions else ""
    return f"It waits for the signal {names}{payload}."


def current_state(definition: Definition, name: str) -> MachineState:
    state = definition.steps[definition.positions[name]]
    assert isinstance(state, MachineState)
    return state


async def signal(app: Queuety, run_id: int, name: str, payload: object, key: str | None) -> ActionResult[Any]:
    run = app.workflows.get(run_id)
    before = await run.status()
    definition = await Monitor(app).definition(run_id)
    awaited = (await Monitor(app).calls(run_id)).signals if definition.is_durable else []
    await run.signal(name, payload, idempotency_key=key)
    result = await now_at(run)
    after = result.subject
    has_moved = after.budget.transitions > before.budget.transitions or after.finished_at
    if has_moved and not definition.is_durable:
        return result
    stored = f"The signal {name!r} is stored"
    if definition.is_durable:
        if name in awaited:
            return ActionResult(after, f"{stored}, and run {run_id} was waiting for it.")
        now = f"waits for {' or '.join(map(repr, awaited))}" if awaited else "waits for no signal yet"
        return ActionResult(after, result.text, f"{stored} in case the function asks for it, but it {now}.")
    if name not in (names := signal_names(definition)):
        others = f" Its steps wait for: {', '.join(names)}." if names else ""
        return ActionResult(after, result.text, f"{stored}, but no step waits for it.{others}")
    if wait := current_wait(definition, after):
        return ActionResult(after, result.text, f"{stored}, but it did not end the wait. {needs_of(wait)}")
    return ActionResult(after, f"{result.text} {stored} until the run comes to a step that waits for it.")


async def send(
    app: Queuety,
    machine_id: int,
    event: str,
    payload: object,
    key: str | None,
    *,
    seen: str | UnsetType = UNSET,
) -> ActionResult[Any]:
    """`seen` is the state that the machine was in."""
    machine = app.machines.get(machine_id)
    before = await machine.status()
    state = before.current_state
    refuse_if_changed(seen, state, f"Machine {machine_id} has moved to the state {state!r}")
    try:
        await machine.send(event, payload, idempotency_key=key)
    except InvalidTransition as refusal:
        edges = current_state(await Monitor(app).definition(machine_id), state).edges
        guards = [edge.guard for edge in edges if edge.event == event and edge.guard is not None]
        if before.finished_at or all(guard in app.registry.guards for guard in guards):
            raise
        raise InvalidTransition(
            f"The event {event!r} is guarded by {', '.join(guards)}, which is code of your app. Start the "
            "command or the dashboard with --app MODULE:app, so that it can run the guard."
        ) from refusal
    result = await now_at(machine)
    if before.status == "running":
        return ActionResult(
            result.subject, f"{result.text} An event is kept until the state's action has ended."
        )
    return result
