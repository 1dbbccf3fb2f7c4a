"""Stop a worker's process on time, whatever its handlers do."""

import logging
import os
import sys
import threading
from asyncio import AbstractEventLoop
from contextlib import suppress

import anyio
from anyio.abc import TaskStatus

from queuety_async.pool.channel import Channel, Order
from queuety_async.pool.signals import StopSignals
from queuety_async.worker.worker import Worker

log = logging.getLogger("queuety")

TIME_TO_LEAVE = 5.0
"""The time after the drain in which handlers stop, outcomes are stored and the app closes."""
TIME_TO_LOG = 0.2


def time_to_exit(order: Order, drain_timeout: float) -> float:
    return TIME_TO_LEAVE + (drain_timeout if order is Order.DRAIN else 0)


class ProcessSupervisor:
    """Passes signals and the parent's orders to a worker, and ends the process if that is late to stop.

    It runs on an event loop of its own, in another thread, because a handler may block the worker's loop.
    """

    def __init__(
        self, worker: Worker, worker_loop: AbstractEventLoop, signals: StopSignals, parent: Channel | None
    ) -> None:
        self.exit_status = 1
        """The status with which the process ends if its deadline passes."""
        self._worker = worker
        self._worker_loop = worker_loop
        self._signals = signals
        self._parent = parent

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        """Run until cancelled. If the deadline passes first, or one of its tasks fails, end the process."""
        try:
            with anyio.CancelScope() as self._until_exit:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._follow_signals)
                    if self._parent is not None:
                        tasks.start_soon(self._follow_parent, self._parent)
                        tasks.start_soon(self._send_worker_ids, self._parent)
                    task_status.started()
                    await anyio.sleep_forever()
        except Exception as error:
            self._exit("The process could no longer be stopped by a signal, so it exits now.", error)
        self._exit("A task or thread would not stop in time, so the process exits without it.")

    def exit_within(self, seconds: float) -> None:
        self._until_exit.deadline = min(self._until_exit.deadline, anyio.current_time() + seconds)

    async def _follow_signals(self) -> None:
        order = Order.DRAIN
        async for _ in self._signals:
            self._obey(order)
            order = Order.STOP

    async def _follow_parent(self, parent: Channel) -> None:
        async for order in parent:
            self._obey(Order(order))
        self._obey(Order.STOP)

    async def _send_worker_ids(self, parent: Channel) -> None:
        """The parent needs the id to take back the jobs of a dead child. A lost lease changes the id."""
        sent = None
        while True:
            if (worker_id := self._worker.id) and worker_id != sent:
                parent.send(sent := worker_id)
            # The first id must be out before the first job can kill this process.
            await anyio.sleep(0.25 if sent else 0.001)

    def _obey(self, order: Order) -> None:
        worker = self._worker
        with suppress(RuntimeError):  # The worker's loop has closed already.
            if order is Order.RETIRE:
                self._worker_loop.call_soon_threadsafe(worker.retire)
            else:
                self.exit_within(time_to_exit(order, worker.settings.drain_timeout))
                self._worker_loop.call_soon_threadsafe(lambda: worker.stop(drain=order is Order.DRAIN))

    def _exit(self, why: str, error: Exception | None = None) -> None:
        def say_why() -> None:
            log.warning(why, exc_info=error)
            sys.stdout.flush()

        # Whatever is stuck may hold the lock of a log or a stream, so the message can't be waited for.
        logger = threading.Thread(target=say_why, daemon=True)
        logger.start()
        logger.join(TIME_TO_LOG)
        os._exit(self.exit_status)
