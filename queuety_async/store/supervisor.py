"""Run a session's long-lived tasks in one anyio task group."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import Self

import anyio
from anyio.abc import TaskGroup

from queuety_async.errors import DatabaseUnavailable

log = logging.getLogger("queuety")

Work = Callable[[], Awaitable[None]]

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 5.0


class Supervisor:
    """A task that crashes is logged and started again, and the others go on.

    anyio needs one task to both enter and leave a task group, but an app may be opened in one task and
    closed in another. So the group lives in a task of its own.
    """

    def __init__(self, group: TaskGroup, host: asyncio.Task[None]) -> None:
        self._group = group
        self._host = host

    @classmethod
    async def start(cls) -> Self:
        entered: asyncio.Future[TaskGroup] = asyncio.get_running_loop().create_future()

        async def hold_group() -> None:
            async with anyio.create_task_group() as group:
                if not entered.cancelled():
                    entered.set_result(group)
                    await anyio.sleep_forever()

        host = asyncio.create_task(hold_group(), name="queuety-session", context=contextvars.Context())
        return cls(await entered, host)

    def spawn(self, work: Work) -> None:
        if self._group.cancel_scope.cancel_called:
            raise DatabaseUnavailable("The app was closed.")
        name = getattr(work, "__qualname__", repr(work))
        # The task outlives whoever first needed it, so it must not inherit that caller's context variables.
        contextvars.Context().run(lambda: self._group.start_soon(self._keep_running, work, name, name=name))

    async def close(self) -> None:
        self._group.cancel_scope.cancel()
        await asyncio.wait([self._host])

    async def _keep_running(self, work: Work, name: str) -> None:
        pause = FIRST_PAUSE
        while True:
            started_at = anyio.current_time()
            try:
                return await work()
            except (Exception, asyncio.CancelledError) as error:
                if is_cancellation(error):
                    raise
                log.exception("The background task %s crashed, and is started again.", name)
            if anyio.current_time() - started_at > LONGEST_PAUSE:
                pause = FIRST_PAUSE
            await anyio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)


def is_cancellation(error: BaseException) -> bool:
    """Whether this task was told to stop. Awaiting a cancelled future raises the same error."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
