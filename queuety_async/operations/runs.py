"""Steer workflow runs and machines."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import UNSET, UnsetType

from queuety_async.app import Queuety
from queuety_async.errors import InvalidTransition
from queuety_async.monitoring import Monitor
from queuety_async.monitoring.run_limits import RUN_LIMITS
from queuety_async.operations.result import ActionResult, refuse_if_changed
from queuety_async.workflows.handle import RunHandle, WorkflowHandle


def place_of(run: Any) -> str | None:
    """The step of a run or the state of a machine, and how many of its parts have ended."""
    place: str | None = getattr(run, "current_step_name", None) or getattr(run, "current_state", None)
    if getattr(run, "parts_total", None):
        return f"{place} ({run.parts_succeeded + run.parts_failed} of {run.parts_total})"
    return place


def standing(handle: RunHandle[Any], run: Any) -> str:
    """Where a run stands, as a sentence."""
    at = f", at {place}" if (place := place_of(run)) and not run.finished_at else ""
    return f"{title(handle)} is {run.status.replace('_', ' ')}{at}."


def title(handle: RunHandle[Any]) -> str:
    return f"{'Machine' if handle.is_machine else 'Run'} {handle.id}"


async def now_at(handle: RunHandle[Any], before: str = "") -> ActionResult[Any]:
    """The result of a change that was meant to let the run go on. It warns if the run has failed."""
    run = await handle.status()
    return ActionResult(run, before + standing(handle, run), run.error if run.status == "failed" else None)


async def pause(run: WorkflowHandle) -> ActionResult[Any]:
    await run.pause()
    return await now_at(run)


async def resume(run: WorkflowHandle) -> ActionResult[Any]:
    await run.resume()
    return await now_at(run)


async def retry(
    run: WorkflowHandle, limits: Mapping[str, int | None] | None = None, *, seen: datetime | UnsetType = UNSET
) -> ActionResult[Any]:
    """Retry a failed run, after changing `limits`. `seen` is when it failed."""
    before = await run.status()
    if before.status != "failed":
        raise InvalidTransition(
            f"Run {run.id} can't be retried: it is {before.status.replace('_', ' ')}, not failed."
        )
    refuse_if_changed(seen, before.finished_at, f"Run {run.id} has been retried already, and failed again")
    changed = f"{(await set_limits(run, limits)).text} " if limits else ""
    await run.retry()
    return await now_at(run, changed)


async def set_limits(
    handle: RunHandle[Any], limits: Mapping[str, Any], *, seen: Mapping[str, int | None] | None = None
) -> ActionResult[Any]:
    """`None` removes a limit. `seen` has the limits as they were."""
    if seen:
        budget = (await handle.status()).budget
        for name, limit in seen.items():
            refuse_if_changed(limit, getattr(budget, name), _limit_now(name, getattr(budget, name)))
    await handle.set_limits(**limits)
    text = " ".join(f"{_limit_now(name, limit)}." for name, limit in limits.items())
    return ActionResult(await handle.status(), text)


def _limit_now(name: str, limit: int | None) -> str:
    label, _ = RUN_LIMITS[name]
    return f"The limit on {label.lower()} is now {'removed' if limit is None else f'{limit:,}'}"


async def cancel(app: Queuety, handle: RunHandle[Any], *, descendants: bool) -> ActionResult[Any]:
    await handle.status()  # A run of the other kind, or none at all, is refused here.
    below = (await Monitor(app).tree(handle.id)).work_below
    await handle.cancel(descendants=descendants)
    run = await handle.status()
    text = standing(handle, run)
    if not below:
        return ActionResult(run, text)
    if descendants:
        return ActionResult(run, f"{text} Workers will now cancel the {below} below it.")
    return ActionResult(
        run, text, f"It had {below} under way below it. Those that it was not running as a step go on."
    )
