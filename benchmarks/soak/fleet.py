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
from benchmarks.soak import journal
from benchmarks.soak.app import NEW_VERSION, OLD_VERSION, VERSION_VARIABLE

LEASE = 3
WORK = ["-m", "queuety_async", "work", "benchmarks.soak.app:app", f"--lease={LEASE}", "--drain-timeout=2"]

Process = subprocess.Popen[bytes]


class Fleet:
    def __init__(self, dsn: str, directory: Path) -> None:
        self.members: list[Process] = []
        self.ended_at: dict[int, float] = defaultdict(lambda: math.inf)
        self.lapses: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
        """When a frozen process was past the lease of its jobs ("job"), or that of its permits ("permit")."""
        self.findings: list[str] = []
        self.directory = directory
        self.frozen: set[int] = set()
        self.versions: dict[int, str] = {}
        """The version of the app that each process runs."""
        self._version = NEW_VERSION
        self._dsn = dsn
        self._prefixes: dict[int, Sequence[str]] = {}
        self._doomed: set[int] = set()

    def spawn(self, prefix: Sequence[str]) -> Process:
        """The journal knows a process by its id, so an id that has come round again is passed over."""
        # The first worker is never replaced, so there is always one that must leave new work alone.
        version = self._version if self._prefixes else OLD_VERSION
        while (member := self._launch(prefix, version)).pid in self._prefixes:
            member.kill()
            member.wait()
        self._prefixes[member.pid], self.versions[member.pid] = prefix, version
        return member

    def _launch(self, prefix: Sequence[str], version: str) -> Process:
        variables = {
            "QUEUETY_DSN": self._dsn,
            journal.VARIABLE: str(self.directory),
            VERSION_VARIABLE: version,
        }
        with (self.directory / "workers.log").open("ab") as log:
            return subprocess.Popen(
                [*prefix, sys.executable, *WORK],
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def has_worked(self, member: Process) -> bool:
        path = journal.path_of(self.directory, member.pid)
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

    async def deploy(self, version: str) -> None:
        """Replace the workers with ones of this version, one after another, but for the first."""
        self._version = version
        for place in range(1, len(self.members)):
            while self.versions[(member := self.members[place]).pid] != version:
                if member.pid not in self.frozen and member.pid not in self._doomed:
                    self.end(member, signal.SIGTERM)
                await asyncio.sleep(0.2)
            await asyncio.sleep(0.5)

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
