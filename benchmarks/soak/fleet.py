"""The worker processes, and a record of when each could not answer for its handlers."""

import asyncio
import math
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.child import ROOT
from benchmarks.soak import ledger

LEASE = 3
WORK = ["-m", "queuety_async", "work", "benchmarks.soak.app:app", f"--lease={LEASE}", "--drain-timeout=2"]

Process = subprocess.Popen[bytes]


class Fleet:
    def __init__(self, dsn: str, directory: Path) -> None:
        self.members: list[Process] = []
        self.ended_at: dict[int, float] = defaultdict(lambda: math.inf)
        self.lapses: dict[int, list[tuple[float, float]]] = defaultdict(list)
        """When a frozen process was past its lease."""
        self.findings: list[str] = []
        self.directory = directory
        self._dsn = dsn
        self._prefixes: dict[int, Sequence[str]] = {}
        self._doomed: set[int] = set()

    def spawn(self, prefix: Sequence[str]) -> Process:
        """The ledger knows a process by its id, so an id that has come round again is passed over."""
        while (member := self._launch(prefix)).pid in self._prefixes:
            member.kill()
            member.wait()
        self._prefixes[member.pid] = prefix
        return member

    def _launch(self, prefix: Sequence[str]) -> Process:
        with (self.directory / "workers.log").open("ab") as log:
            return subprocess.Popen(
                [*prefix, sys.executable, *WORK],
                cwd=ROOT,
                env={**os.environ, "QUEUETY_DSN": self._dsn, ledger.VARIABLE: str(self.directory)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def has_worked(self, member: Process) -> bool:
        path = ledger.path_of(self.directory, member.pid)
        if not path.exists():
            return False
        with path.open() as file:
            return any(" vitals " not in line for line in file)

    def is_working(self, member: Process) -> bool:
        return member.poll() is None and member.pid not in self._doomed and self.has_worked(member)

    def end(self, member: Process, number: signal.Signals) -> None:
        self._doomed.add(member.pid)
        if number == signal.SIGKILL:
            self.ended_at[member.pid] = time.time()
        member.send_signal(number)

    async def replace_the_dead(self) -> None:
        """A worker may refuse to start while the database is down. Once it works, it must not exit."""
        while True:
            for place, member in enumerate(self.members):
                if member.poll() is not None:
                    if member.pid not in self._doomed and self.has_worked(member):
                        self.findings.append(f"worker {member.pid} exited by itself ({member.returncode})")
                    self.ended_at[member.pid] = min(self.ended_at[member.pid], time.time())
                    self.members[place] = self.spawn(self._prefixes[member.pid])
            await asyncio.sleep(0.2)

    async def stop(self) -> None:
        for member in self.members:
            self.end(member, signal.SIGTERM)
        for member in self.members:
            if (code := await asyncio.to_thread(member.wait, 30)) and self.has_worked(member):
                self.findings.append(f"worker {member.pid} exited with {code} on SIGTERM")

    def kill_all(self) -> None:
        for member in self.members:
            member.kill()
            member.wait()
