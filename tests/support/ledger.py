"""A file that handlers in any process append to, so that a test need not take the queue's word."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.waiting import eventually

VARIABLE = "TEST_LEDGER"


def note(event, **facts):
    """For a handler in a worker process. An entry is one write, so a kill never tears it."""
    Ledger(os.environ[VARIABLE]).note(event, **facts)


class Ledger:
    """Each entry has `.event`, `.pid`, `.at` (the machine's monotonic clock) and the facts it was given."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def note(self, event, **facts):
        entry = {"event": event, "pid": os.getpid(), "at": time.monotonic(), **facts}
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def entries(self, event=None, **facts):
        """The entries, oldest first, that match all that is given."""
        wanted = facts if event is None else {"event": event, **facts}
        whole_lines = self.path.read_bytes().split(b"\n")[:-1]
        found = (entry for entry in map(json.loads, whole_lines) if wanted.items() <= entry.items())
        return [SimpleNamespace(**entry) for entry in found]

    async def wait_for(self, event, count=1, timeout=20, **facts):
        """Wait until at least `count` entries match, and return all that do."""
        await eventually(lambda: len(self.entries(event, **facts)) >= count, timeout)
        return self.entries(event, **facts)
