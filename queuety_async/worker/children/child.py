"""The program of a child process: it runs one handler at a time, for as long as its worker lives."""

import importlib
import json
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing import spawn
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import anyio

from queuety_async.context import AttachmentKind, Context, Labels, Settle, running
from queuety_async.errors import InvalidTransition
from queuety_async.values.text import described, traceback_of
from queuety_async.worker.children.messages import (
    ChildCall,
    ChildRaised,
    ChildReturned,
    ContextCall,
    Ready,
    find_function,
)


class ChildContext(Context):
    """`current()` in a child process. It passes its calls on to the real one, in the worker."""

    def __init__(self, attributes: dict[str, Any], worker: Connection) -> None:
        vars(self).update(attributes)
        self._worker = worker

    def _ask(self, method: str, *arguments: Any) -> Any:
        self._worker.send(ContextCall(method, arguments))
        answer = self._worker.recv()
        if isinstance(answer, ChildRaised):
            raise answer.error
        return answer.value

    async def _charge(self, amount: int, labels: Labels) -> Settle:
        number = self._ask("_charge", amount, labels)

        async def settle(actual: int, more_labels: Labels) -> None:
            self._ask("settle", number, actual, more_labels)

        return settle

    async def _emit(self, data: str) -> None:
        self._ask("_emit", data)

    async def _attach(self, kind: AttachmentKind, name: str, value: str) -> None:
        self._ask("_attach", kind, name, value)

    async def _fetch(self, kind: AttachmentKind, name: str) -> str | None:
        stored: str | None = self._ask("_fetch", kind, name)
        return stored

    async def _begin(self, session: Any) -> Any:
        self._require_database()

    def _parent_in(self, db: object) -> NoReturn:
        self._require_database()

    def _require_database(self) -> NoReturn:
        raise InvalidTransition(
            f"{self.name!r} has in_process=True, so it can't use the app or a transaction. "
            "Return a value instead, and act on it in a later step or job."
        )


async def _run(call: ChildCall, worker: Connection) -> ChildReturned:
    function = find_function(call.module, call.qualified_name)
    if function is None:
        raise ImportError(f"Importing {call.module} doesn't define {call.qualified_name}.")
    running.set(ChildContext(call.context, worker))
    # In a thread, as on the worker, so that the handler reaches `current()` through `anyio.from_thread.run`.
    return ChildReturned(await anyio.to_thread.run_sync(partial(function, *call.arguments, **call.keywords)))


def _as_message(error: BaseException) -> bytes:
    """Many exceptions can be pickled but not rebuilt, and the worker must be able to read this one."""
    try:
        message = pickle.dumps(ChildRaised(error, traceback_of(error)))
        if type(pickle.loads(message).error) is type(error):
            return message
    except Exception:
        pass
    return pickle.dumps(ChildRaised(RuntimeError(described(error)), traceback_of(error)))


def _end_with_worker() -> None:
    """The worker holds the other end of standard input, which closes however the worker ends."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def _main(socket_number: str, module: str, preparation: str) -> None:
    _end_with_worker()
    worker = Connection(int(socket_number))
    os.set_inheritable(worker.fileno(), False)

    def reset_fork() -> None:
        worker.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    # systemd signals every process of a service, but it is for the worker to decide how long a job may go on.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=reset_fork)
    spawn.prepare(json.loads(preparation))
    importlib.import_module(module)
    worker.send(Ready())
    while True:
        request = worker.recv_bytes()
        try:
            answer = pickle.dumps(anyio.run(_run, pickle.loads(request), worker))
        except BaseException as error:
            answer = _as_message(error)
        sys.stdout.flush()
        worker.send_bytes(answer)
        del request, answer  # An idle process shouldn't hold a large payload.


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The worker has gone.
        _main(*sys.argv[1:])
    os.killpg(0, signal.SIGKILL)
