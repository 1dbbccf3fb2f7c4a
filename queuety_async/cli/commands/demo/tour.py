"""The demo, from start to end."""

import asyncio
import secrets
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio

from queuety_async import Queuety, Workflow, WorkflowFailed, WorkflowHandle, WorkflowStatus
from queuety_async.cli.commands.demo.digest import build, packed
from queuety_async.cli.commands.demo.meter import Meter
from queuety_async.cli.commands.demo.screen import Screen
from queuety_async.cli.display.output import agrees
from queuety_async.testing.environment import drop_schema

WORKERS = ("worker 1", "worker 2")
FILES_AT_ONCE = 4
FRAME = 0.08


class Tour:
    def __init__(self, folder: Path) -> None:
        self._state = {"folder": packed(folder)}
        self._meter = Meter()
        self.screen = Screen(self._meter, WORKERS)

    @asynccontextmanager
    async def working(self, dsn: str) -> AsyncIterator[tuple[Queuety, Workflow]]:
        """Two workers with an app each, as on two hosts, on a schema that is dropped afterwards."""
        schema = f"queuety_demo_{secrets.token_hex(4)}"
        try:
            async with AsyncExitStack() as workers:
                for name in WORKERS:
                    app, digest = build(dsn, schema, self._meter, name)
                    await workers.enter_async_context(app.worker(concurrency=FILES_AT_ONCE, drain_timeout=1))
                yield app, digest
        finally:
            with anyio.CancelScope(shield=True):
                await drop_schema(dsn, schema)

    async def show(self, digest: Workflow) -> None:
        screen = self.screen
        screen.heading(1, "Plan")
        run = await digest.dispatch(self._state)
        plan = (await _until(run, lambda status: "files" in status.state)).state
        screen.plan(plan)

        screen.heading(2, "Fan out under a weighted budget")
        with screen.fan_out() as live:
            await _until(run, _awaits_approval, lambda: screen.progress(live, len(plan["files"])))
        screen.peak()

        screen.heading(3, "Wait for approval")
        screen.say(f"Run {run.id} waits for a signal. It holds no worker, and could wait for weeks.")
        is_approved = await self._approval(run)

        screen.heading(4, "Report")
        if is_approved:
            screen.report(await run.result())
        else:
            screen.say("Not approved, so the run is cancelled and nothing is published.")

        allowance = max(1, plan["units"] // 2)
        screen.heading(5, f"The same again, with too small an allowance: max_cost_units({allowance})")
        read_before = self._meter.handled.total()
        stopped = await digest.max_cost_units(allowance).dispatch(self._state)
        status = await _until(stopped, lambda status: status.finished_at is not None)
        screen.refusal(status, self._meter.handled.total() - read_before)

    async def _approval(self, run: WorkflowHandle) -> bool:
        is_asked = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
        if not is_asked:
            self.screen.say("There is no terminal to ask on, so the demo approves it.")
        elif not await agrees("   Publish the report?", default=True):
            await run.cancel()
            return False
        await run.signal("approval", {"by": "you" if is_asked else "the demo"})
        return True

    async def keep_busy(self, digest: Workflow) -> None:
        """Live work for the dashboard: one run after another, each left waiting a while for its approval."""
        while True:
            run = await digest.dispatch(self._state)
            await _until(run, lambda status: _awaits_approval(status) or status.finished_at is not None)
            await asyncio.sleep(1)
            if _awaits_approval(await run.status()):
                await run.signal("approval", {"by": "the demo"})


def _awaits_approval(status: WorkflowStatus) -> bool:
    return status.status == "waiting_for_signal"


async def _until(
    run: WorkflowHandle,
    is_reached: Callable[[WorkflowStatus], bool],
    meanwhile: Callable[[], None] = lambda: None,
) -> WorkflowStatus:
    while not is_reached(status := await run.status()):
        if status.finished_at is not None:
            raise WorkflowFailed(f"Run {run.id} ended early: {status.error}")
        meanwhile()
        await asyncio.sleep(FRAME)
    return status
