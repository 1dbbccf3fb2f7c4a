"""The demo, from start to end."""

import asyncio
import secrets
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import msgspec
from anyio.abc import Process

from queuety_async import WorkflowHandle, WorkflowStatus
from queuety_async.cli.commands.demo.digest import CALLS_QUEUE, Functions, Plan, build, packed
from queuety_async.cli.commands.demo.function_worker import function_worker
from queuety_async.cli.commands.demo.meter import Meter
from queuety_async.cli.commands.demo.screen import Screen
from queuety_async.cli.display.output import agrees
from queuety_async.cli.mistakes import Mistake
from queuety_async.testing.environment import drop_schema

WORKERS = ("worker 1", "worker 2")
FILES_AT_ONCE = 4
FRAME = 0.08
READER_ACCOUNT = "you"
LOOP_ACCOUNT = "trial:acme"


class Tour:
    """Two workers make the calls, with an app each as on two hosts. A third runs the functions."""

    def __init__(self, folder: Path, dsn: str, meter: Meter, screen: Screen) -> None:
        self.dsn = dsn
        self.schema = f"queuety_demo_{secrets.token_hex(4)}"
        self._folder = packed(folder)
        self._meter = meter
        self._screen = screen
        self._workers = AsyncExitStack()
        self._functions: Functions
        self._process: Process

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """The workers last for the block, and then the schema is dropped."""
        try:
            async with self._workers:
                for name in WORKERS:
                    self._functions = build(self.dsn, self.schema, self._meter, name)
                    await self._workers.enter_async_context(
                        self._functions.app.worker(
                            queues=[CALLS_QUEUE], concurrency=FILES_AT_ONCE, drain_timeout=1
                        )
                    )
                await self._start_function_worker()
                yield
        finally:
            with anyio.CancelScope(shield=True):
                await drop_schema(self.dsn, self.schema)

    async def show(self) -> None:
        await self._digest_the_folder()
        await self._run_away()

    async def _digest_the_folder(self) -> None:
        screen, meter = self._screen, self._meter
        screen.heading("A durable function calls a model for each file, under a shared budget")
        run = await self._functions.digest.options(account=READER_ACCOUNT).dispatch(self._folder)
        await self._until(run, lambda status: status.budget.transitions > 0)
        plan = await _first_chunk(run)
        screen.plan(plan)
        total = len(plan.files)
        with screen.progress(total) as draw:
            await self._until(run, lambda _: meter.calls.total() >= total // 3, draw)

        screen.heading("Its worker is killed")
        self._process.kill()
        await self._process.wait()
        killed = self._process.pid
        await self._start_function_worker()
        screen.killed(killed, self._process.pid, total)
        with screen.progress(total) as draw:
            await self._until(run, lambda status: status.status == "waiting_for_signal", draw)

        screen.heading("Nothing was paid twice")
        screen.bill(total, (await self._functions.app.accounts.balance(READER_ACCOUNT)).spent)

        screen.heading("The function waits for your approval")
        screen.say(f"Run {run.id} waits for a signal. It holds no worker, and could wait for weeks.")
        if await self._approval(run):
            await self._until(run, _has_ended)
            screen.report(plan, await run.result())
        else:
            screen.say("Not approved, so the run is cancelled and nothing is published.")

    async def _run_away(self) -> None:
        self._screen.heading("An allowance stops a runaway loop")
        self._screen.loop(LOOP_ACCOUNT)
        run = await self._functions.polish.options(account=LOOP_ACCOUNT).dispatch("A first draft")
        status = await self._until(run, _has_ended)
        app = self._functions.app
        rewrites = await app.jobs.count(workflow_id=run.id, name="rewrite", status="completed")
        self._screen.stopped(status, rewrites, await app.accounts.balance(LOOP_ACCOUNT))

    async def _start_function_worker(self) -> None:
        self._process = await self._workers.enter_async_context(function_worker(self.dsn, self.schema))

    async def _approval(self, run: WorkflowHandle) -> bool:
        is_asked = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
        if not is_asked:
            self._screen.say("There is no terminal to ask on, so the demo approves it.")
        elif not await agrees("   Publish the report?", default=True):
            await run.cancel()
            return False
        await run.signal("approval", {"by": "you" if is_asked else "the demo"})
        return True

    async def _until(
        self,
        run: WorkflowHandle,
        is_reached: Callable[[WorkflowStatus], bool],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> WorkflowStatus:
        while not is_reached(status := await run.status()):
            if _has_ended(status):
                raise Mistake(f"Run {run.id} ended early: {status.error}")
            if self._process.returncode is not None:
                raise Mistake(f"The demo's worker has exited with the code {self._process.returncode}.")
            meanwhile()
            await asyncio.sleep(FRAME)
        return status


def _has_ended(status: WorkflowStatus) -> bool:
    return status.finished_at is not None


async def _first_chunk(run: WorkflowHandle) -> Plan:
    chunks: Any = run.stream()
    async with aclosing(chunks):
        return msgspec.convert((await anext(chunks)).data, Plan)
