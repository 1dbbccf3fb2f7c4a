"""Run one worker as the whole job of this process."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from queuety_async.app import Queuety
from queuety_async.pool.channel import Channel, Order
from queuety_async.pool.deadline import ExitDeadline
from queuety_async.worker.settings import WorkerOptions
from queuety_async.worker.worker import Worker

Work = Callable[[Worker], Coroutine[Any, Any, int]]

TIME_TO_LEAVE = 5.0
"""After the drain: for handlers to stop, outcomes to be stored, and the app to close."""
# Less than the second for which a worker that has left keeps the units of handlers that go on.
TIME_FOR_LEFTOVERS = 0.5


def run_worker_process(
    app: Queuety, options: WorkerOptions, *, in_pool: bool = False, work: Work = Worker.run
) -> int:
    """Work until a signal or `max_jobs`, and return the exit status. Call it from the main thread.

    SIGTERM or SIGINT drains, and a second one skips the drain. If a task or thread then won't end,
    this doesn't return: it ends the process.
    """
    worker = app.worker(**options)
    worker.owns_process, worker.is_replaceable = True, in_pool
    parent = Channel.to_parent() if in_pool else None
    deadline = ExitDeadline()
    threads_before = set(threading.enumerate())
    runner = asyncio.Runner(loop_factory=_new_loop)
    loop = runner.get_loop()

    def obey(order: Order) -> None:
        if order is not Order.RETIRE:
            deadline.within(time_to_exit(order, worker.settings.drain_timeout))
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_stop, worker, order)

    try:
        with orders_from_signals(obey), runner:
            if parent is not None:
                threading.Thread(
                    target=_follow, args=(parent, obey), name="queuety-pool", daemon=True
                ).start()
            try:
                _complete(loop.create_task(_run(worker, work, parent)))
                deadline.status = 0
            finally:
                deadline.within(TIME_FOR_LEFTOVERS)
        for thread in set(threading.enumerate()) - threads_before:
            if not thread.daemon:
                thread.join()
    finally:
        deadline.lift()
    return 0


def time_to_exit(order: Order, drain_timeout: float) -> float:
    return TIME_TO_LEAVE + (drain_timeout if order is Order.DRAIN else 0)


@contextmanager
def orders_from_signals(obey: Callable[[Order], object]) -> Iterator[None]:
    """Not the loop's own signal handlers, which would not run while a job blocks the loop."""
    orders = iter([Order.DRAIN])
    before = {
        number: signal.signal(number, lambda *_: obey(next(orders, Order.STOP)))
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _new_loop() -> asyncio.AbstractEventLoop:
    if find_spec("uvloop") is None:
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _complete(task: asyncio.Task[None]) -> None:
    while not task.done():
        # asyncio lets these out of any task, such as one that a handler started. Its awaiter gets them too.
        with suppress(SystemExit, KeyboardInterrupt):
            task.get_loop().run_until_complete(task)
    task.result()


def _follow(parent: Channel, obey: Callable[[Order], None]) -> None:
    for order in parent.received():
        obey(Order(order))
    obey(Order.STOP)


def _stop(worker: Worker, order: Order) -> None:
    if order is Order.RETIRE:
        worker.retire()
    else:
        worker.stop(drain=order is Order.DRAIN)


async def _run(worker: Worker, work: Work, parent: Channel | None) -> None:
    task = asyncio.create_task(work(worker))
    told = None
    while parent is not None and not task.done():
        # The parent must know the id before the first job can kill this process. A lost lease changes it.
        await asyncio.wait([task], timeout=0.25 if told else 0.001)
        if worker.id and worker.id != told:
            parent.send(told := worker.id)
    await task
