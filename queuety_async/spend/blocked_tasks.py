"""Find the tasks that can't go on until some other tasks do.

A task that holds an open charge and awaits its own subtasks can't settle while they wait for room. asyncio
has no public way to ask what a task awaits, so this reads private attributes. Whatever it doesn't recognise
counts as able to go on, and `Charges` has a time limit for that case.
"""

import asyncio
from collections.abc import Container, Iterable
from typing import Any

Task = asyncio.Task[Any]


def blockers(task: Task, waiting: Container[Task]) -> set[Task]:
    """The `waiting` tasks that `task` is or awaits, at any depth. Empty if it awaits anything else too."""
    found: set[Task] = set()
    seen: set[asyncio.Future[Any]] = set()
    to_visit: list[asyncio.Future[Any]] = [task]
    while to_visit:
        future = to_visit.pop()
        if future in seen or future.done():
            continue
        seen.add(future)
        if isinstance(future, asyncio.Task) and future in waiting:
            found.add(future)
        elif awaited := [each for each in _awaited_by(future) if not each.done()]:
            to_visit += awaited
        else:
            return set()
    return found


def _awaited_by(future: asyncio.Future[Any]) -> Iterable[asyncio.Future[Any]]:
    if not isinstance(future, asyncio.Task):
        return getattr(future, "_children", ())  # gather()
    next_future = getattr(future, "_fut_waiter", None)
    if next_future is None or next_future.done():
        return ()
    # These await a plain future, which their subtasks complete.
    coroutine: Any = future.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        match frame.f_code.co_qualname:
            case "TaskGroup.__aexit__":  # asyncio's, or anyio's
                return getattr(frame.f_locals.get("self"), "_tasks", ())
            case "_wait" if frame.f_globals is vars(asyncio.tasks):
                return frame.f_locals.get("fs", ())  # type: ignore[no-any-return]
            case "wait_for" if asyncio.isfuture(inner := frame.f_locals.get("fut")):
                return [inner]
        coroutine = coroutine.cr_await
    return [next_future]
