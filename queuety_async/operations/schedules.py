"""Pause, resume and remove schedules."""

from datetime import UTC

from queuety_async.app import Queuety
from queuety_async.operations.result import ActionResult


async def pause(app: Queuety, name: str) -> ActionResult[dict[str, str]]:
    was_paused = (await app.schedules.status(name)).is_paused
    await app.schedules.pause(name)
    text = f"The schedule {name!r} was paused already." if was_paused else f"Paused the schedule {name!r}."
    return ActionResult({"paused": name}, text)


async def resume(app: Queuety, name: str) -> ActionResult[dict[str, str]]:
    was_paused = (await app.schedules.status(name)).is_paused
    await app.schedules.resume(name)
    next_at = (await app.schedules.status(name)).next_at.astimezone(UTC)
    text = f"Resumed the schedule {name!r}." if was_paused else f"The schedule {name!r} was not paused."
    return ActionResult({"resumed": name}, f"{text} Its next tick is at {next_at:%Y-%m-%d %H:%M:%S} UTC.")


async def remove(app: Queuety, name: str) -> ActionResult[dict[str, str]]:
    is_declared = (await app.schedules.status(name)).is_declared
    await app.schedules.remove(name)
    warning = "An app that declares it brings it back. To stop it for good, pause it or change the code."
    return ActionResult(
        {"removed": name}, f"Removed the schedule {name!r}.", warning if is_declared else None
    )
