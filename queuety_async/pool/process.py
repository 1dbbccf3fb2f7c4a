"""Run one worker as the whole job of this process."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from anyio.from_thread import start_blocking_portal

from queuety_async.app import Queuety
from queuety_async.pool.channel import Channel
from queuety_async.pool.signals import StopSignals
from queuety_async.pool.supervisor import ProcessSupervisor
from queuety_async.worker.settings import WorkerOptions
from queuety_async.worker.worker import Worker

Work = Callable[[Worker], Coroutine[Any, Any, int]]

TIME_FOR_LEFTOVERS = 0.5
"""How long tasks and threads may outlive the worker. Their jobs keep their units for a second."""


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
    runner = asyncio.Runner(loop_factory=_new_loop)
    with StopSignals() as signals, start_blocking_portal() as portal:
        supervisor = ProcessSupervisor(worker, runner.get_loop(), signals, parent)
        supervising, _ = portal.start_task(supervisor.run)
        threads_before = set(threading.enumerate())
        with runner:
            try:
                _complete(runner.get_loop().create_task(work(worker)), signals)
                supervisor.exit_status = 0
            finally:
                portal.call(supervisor.exit_within, TIME_FOR_LEFTOVERS)
        for thread in set(threading.enumerate()) - threads_before:
            if not thread.daemon:
                thread.join()
        supervising.cancel()
    return 0


def _new_loop() -> asyncio.AbstractEventLoop:
    if find_spec("uvloop") is None:
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _complete(task: asyncio.Task[int], signals: StopSignals) -> None:
    while not task.done():
        task.get_loop().call_soon(signals.take_wakeup_socket)
        # asyncio stops the loop when any task raises one of these, even a task that a handler started.
        # The handler that awaits that task gets the error too, so the loop can simply go on.
        with suppress(SystemExit, KeyboardInterrupt):
            task.get_loop().run_until_complete(task)
    task.result()
