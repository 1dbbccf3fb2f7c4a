"""Real worker processes.

SOURCE = '''
@app.job
async def greet(name: str) -> None:
    note("greeted", name=name)
'''

async with worker_processes(env.dsn, env.schema, source=SOURCE) as workers:
    worker = await workers.start("--lease", 1)
    await app.jobs.dispatch("greet", {"name": "Ana"})
    await workers.ledger.wait_for("greeted")
    await worker.kill()
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tests.support.ledger import VARIABLE, Ledger
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
PRELUDE = """\
import asyncio, os, time
from queuety_async import *
from tests.support.ledger import note

app = Queuety(schema=os.environ["QUEUETY_SCHEMA"])
"""


@asynccontextmanager
async def worker_processes(dsn, schema, *, module=None, source=None):
    """Yields a `Workers` for the `app` of a module, and kills whatever it started on the way out.

    Name a `module` that builds `Queuety(schema=os.environ["QUEUETY_SCHEMA"])`, or give its `source`,
    which follows `PRELUDE` and may build an `app` of its own.
    """
    with tempfile.TemporaryDirectory(prefix="queuety-workers-") as name:
        directory = Path(name)
        if source is not None:
            module = "worker_app"
            (directory / "worker_app.py").write_text(PRELUDE + textwrap.dedent(source))
        workers = Workers(directory, f"{module}:app", dsn, schema)
        try:
            yield workers
        finally:
            for process in workers.started:
                process.end_group()
                print(f"--- output of process {process.pid}\n{process.output}")


class Workers:
    def __init__(self, directory, target, dsn, schema):
        self.directory = directory
        self.target = target
        self.ledger = Ledger(directory / "ledger")
        self.started = []
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("QUEUETY_")},
            "QUEUETY_DSN": dsn,
            "QUEUETY_SCHEMA": schema,
            "PYTHONPATH": os.pathsep.join([str(directory), str(ROOT)]),
            "PYTHONUNBUFFERED": "1",
            VARIABLE: str(self.ledger.path),
        }
        self._numbers = itertools.count(1)

    async def start(self, *flags, **environment):
        """Start `queuety work` with these flags. It returns at once: wait for the ledger or the output."""
        return await self.python("-m", "queuety_async", "work", self.target, *flags, **environment)

    async def python(self, *arguments, **environment):
        """Start any Python program in the workers' environment."""
        log = self.directory / f"output-{next(self._numbers)}"
        process = Process([sys.executable, *map(str, arguments)], self.environment | environment, log)
        self.started.append(process)
        return process

    def with_pid(self, pid):
        """The process that wrote a ledger entry."""
        return next(process for process in self.started if process.pid == pid)


class Process:
    """It leads a process group of its own, so that a pool's children end with the test too."""

    def __init__(self, command, environment, log):
        self._log = log
        with log.open("wb") as output:
            self._popen = subprocess.Popen(
                command,
                env=environment,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.pid = self._popen.pid

    @property
    def output(self):
        """Its stdout and stderr so far."""
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        """None while it runs. It is not reaped, so its id can't pass to a stranger before the clean-up."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def send(self, number):
        os.kill(self.pid, number)

    def freeze(self):
        self.send(signal.SIGSTOP)

    def thaw(self):
        self.send(signal.SIGCONT)

    async def kill(self):
        self.send(signal.SIGKILL)
        return await self.wait()

    async def terminate(self, timeout=20):
        """Send SIGTERM, and return the exit code."""
        self.send(signal.SIGTERM)
        return await self.wait(timeout)

    async def wait(self, timeout=20):
        """Its exit code, or minus the signal that killed it."""
        await eventually(lambda: self.returncode is not None, timeout)
        return self.returncode

    async def prints(self, text, timeout=20):
        """Wait until `text` is in its output."""
        with suppress(TimeoutError):
            await eventually(lambda: text in self.output or self.returncode is not None, timeout)
        assert text in self.output

    def end_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()
