"""The one step in the definition of a durable function, and the job in which its body runs.

A body has a job only while there is something for it to do. That job replays the body, tells it the news,
runs its steps, and ends when only calls outside the worker, timers and signals are left to wait for.
"""

from functools import lru_cache
from typing import Any

from queuety_async.durable.engine.effects import CancelChildren, TellBody
from queuety_async.jobs.options import PRIORITIES, Spec
from queuety_async.workflows.engine.effects import CancelJobs, NewJob
from queuety_async.workflows.engine.events import RunEvent, Signal
from queuety_async.workflows.engine.move import Move
from queuety_async.workflows.engine.run import BodyProgress, Progress
from queuety_async.workflows.engine.step import Step

BODY_ATTEMPTS = 10
"""How many workers may die under a body that gets no further."""
BODY_TIMEOUT = 300.0
"""How long a body may go without reaching an `await`."""


class BodyStep(Step, frozen=True, tag="body_step"):
    """`handler` is the function's name with its version, so only a worker with that version runs it."""

    handler: str
    queue: str = "default"
    priority: str = "normal"

    @property
    def spends(self) -> bool:
        return False

    @property
    def has_undo(self) -> bool:
        return True

    def status(self, progress: Progress) -> str:
        body = progress.body
        assert body is not None
        if body.cancel_reason is not None:
            return "compensating"
        if body.job is not None or progress.jobs:
            return "running"
        if body.children or body.watched:
            return "waiting_for_workflows"
        return "waiting_for_signal" if body.signals else "running"

    def enter(self, move: Move) -> None:
        body = move.progress.body = move.progress.body or BodyProgress()
        delay, body.delay = body.delay, None
        wake(move, delay)

    def on(self, move: Move, event: RunEvent) -> None:
        if isinstance(event, Signal) and event.name in (body_of(move).signals or ()):
            announce(move)

    def stop(self, move: Move, reason: str) -> None:
        """The finalizer calls this, since the run has work that only `BodyProgress` counts."""
        if move.progress.body is not None:
            abandon_calls(move, reason)


def body_of(move: Move) -> BodyProgress:
    body = move.progress.body
    assert body is not None
    return body


def announce(move: Move) -> None:
    """There is something that the body has not heard."""
    body = body_of(move)
    if body.job is not None and body.news == body.news_heard:
        move.effects.append(TellBody())
    body.news += 1
    wake(move)


def wake(move: Move, delay: float | None = None) -> None:
    """Give the body a job, unless it has one or must wait."""
    progress, body = move.progress, body_of(move)
    is_untold = body.cancel_reason is not None and not body.is_told_of_cancel
    # What was cancelled with the run must have stopped before the body undoes it. The children have
    # ended when their count is 0, and promote_jobs holds a delayed `undo` job back for the handlers.
    if body.job is not None or progress.is_paused or (is_untold and body.children):
        return
    step = move.step
    assert isinstance(step, BodyStep)
    role = "body" if body.cancel_reason is None else "undo"
    body.job = body.calls = body.calls + 1
    spec = body_job(
        step.handler, step.queue, body.priority or step.priority, role, 0.0 if is_untold else delay
    )
    move.jobs.append(NewJob(spec, "null", body.job, None))


@lru_cache(maxsize=1024)
def body_job(handler: str, queue: str, priority: Any, role: str, delay: float | None) -> Spec:
    return Spec(
        handler=handler,
        queue=queue,
        priority=PRIORITIES.index(priority),
        max_attempts=BODY_ATTEMPTS,
        timeout=BODY_TIMEOUT,
        cost_units=0,
        rate_units=0,
        delay=delay,
        role=role,
    )


def abandon_calls(move: Move, reason: str) -> None:
    """Stop all the work, and take no notice of how it ends."""
    stop_work(move, reason)
    body = body_of(move)
    body.children, body.watched, body.first_live = 0, None, body.calls + 1


def stop_work(move: Move, reason: str) -> None:
    """Cancel the body's job and its calls. Whatever a worker has of the body is out of date from here on."""
    progress, body = move.progress, body_of(move)
    if progress.jobs or body.job is not None:
        move.effects.append(CancelJobs(reason))
    if body.children:
        move.effects.append(CancelChildren())
    move.jobs.clear()
    move.wake_in = None
    progress.jobs = progress.held_units = 0
    body.job = body.due = body.signals = None
    body.report_number = body.stopped_at_report = body.report_number + 1
