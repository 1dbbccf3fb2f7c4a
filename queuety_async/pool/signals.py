"""Catch SIGTERM and SIGINT in a worker's process, but not in the processes that its handlers fork."""

import os
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cache
from typing import Any, Self

import anyio

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_replaced_handlers: dict[int, Any] = {}
_forking = threading.local()


class StopSignals:
    """Enter it in the main thread, and iterate over it in any other, to get each stop signal as it comes.

    `anyio.open_signal_receiver` works only on the main thread's loop, which a job may be blocking. Even
    a plain signal handler waits while that thread is in native code. But the interpreter writes each
    signal's number to its wakeup socket at once, so this class has that socket lead here.
    """

    def __enter__(self) -> Self:
        _protect_forks()
        self._sender, self._receiver = socket.socketpair()
        self._sender.setblocking(False)
        self._loop_socket = -1
        for number in STOP_SIGNALS:
            _replaced_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        _restore_handlers()
        self._sender.close()
        self._receiver.close()

    def take_wakeup_socket(self) -> None:
        """Call it on the main thread's loop after each start, since uvloop sets a socket of its own then."""
        if (earlier := signal.set_wakeup_fd(self._sender.fileno())) != self._sender.fileno():
            self._loop_socket = earlier

    def _handle(self, number: int, _: object) -> None:
        """Pass on a signal that came while the wakeup socket led elsewhere, as it does during start-up."""
        current = signal.set_wakeup_fd(self._sender.fileno())
        signal.set_wakeup_fd(current)
        if current != self._sender.fileno():
            self._sender.send(bytes([number]))

    async def __aiter__(self) -> AsyncIterator[int]:
        while True:
            await anyio.wait_readable(self._receiver)
            [number] = self._receiver.recv(1)
            if number in STOP_SIGNALS:
                yield number
            else:
                # The app may have given the loop a handler for this signal.
                with suppress(OSError):
                    os.write(self._loop_socket, bytes([number]))


def _restore_handlers() -> None:
    signal.set_wakeup_fd(-1)
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())


@cache
def _protect_forks() -> None:
    """Give a forked process the handlers that it would have had without a worker.

    Otherwise `multiprocessing` could not terminate it. The signals are blocked during the fork, because
    Python forgets any that the new process catches before its handlers have been restored.
    """

    def block() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def reset_child() -> None:
        if _replaced_handlers:
            _restore_handlers()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset_child)
