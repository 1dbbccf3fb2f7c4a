"""End the process on time, whatever its handlers do."""

import logging
import math
import os
import sys
import threading
import time
from queue import Empty, SimpleQueue

log = logging.getLogger("queuety")


class ExitDeadline:
    """Kept by a thread, since the event loop may be what is stuck."""

    def __init__(self) -> None:
        self.status = 1
        # Its `put` is safe in a signal handler, where a lock is not.
        self._times: SimpleQueue[float | None] = SimpleQueue()
        threading.Thread(target=self._keep, name="queuety-deadline", daemon=True).start()

    def within(self, seconds: float) -> None:
        self._times.put(time.monotonic() + seconds)

    def lift(self) -> None:
        self._times.put(None)

    def _keep(self) -> None:
        due = math.inf
        while (left := due - time.monotonic()) > 0:
            try:
                given = self._times.get(timeout=min(left, 3600))
            except Empty:
                continue
            if given is None:
                return
            due = min(due, given)
        # Whatever is stuck may hold the lock of a log or a stream.
        last_words = threading.Thread(target=_say_why, daemon=True)
        last_words.start()
        last_words.join(0.2)
        os._exit(self.status)


def _say_why() -> None:
    log.warning("A task or thread would not stop in time, so the process exits without it.")
    sys.stdout.flush()
