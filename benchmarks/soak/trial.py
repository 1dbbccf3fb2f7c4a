"""One trial: load and faults together, then quiet until the work is done, then the verdict."""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.output import table
from benchmarks.harness.server import connected
from benchmarks.soak.app import CREATE_EFFECTS, NEW_VERSION, app
from benchmarks.soak.evidence import Evidence
from benchmarks.soak.fleet import LEASE, Fleet
from benchmarks.soak.judge import Judge
from benchmarks.soak.load import Load

PATIENCE = 10 * LEASE
"""With no job or run ending for this long, whatever is left is stuck."""
UNFINISHED = """
SELECT (SELECT count(*) FROM queuety.jobs WHERE handler <> 'beat')
    + (SELECT count(*) FROM queuety.runs WHERE finished_at IS NULL)
    + (SELECT count(*) - count(DISTINCT pid) FILTER (WHERE pid = ANY ($1))
        FROM queuety.workers WHERE NOT holds_permits)
    + (SELECT count(*) FROM queuety.workers WHERE holds_permits AND pid <> ALL ($1))
"""

Faults = Callable[[float], Awaitable[Mapping[str, object]]]
"""Makes trouble for so many seconds, and returns figures about it."""


@contextmanager
def fleet_on(dsn: str) -> Iterator[Fleet]:
    """Its journal and log are kept if the block raises."""
    fleet = Fleet(dsn, Path(tempfile.mkdtemp(prefix="queuety-soak-")))
    try:
        yield fleet
    except BaseException:
        print(f"The journal and the workers' log are in {fleet.directory}")
        raise
    finally:
        fleet.kill_all()
    shutil.rmtree(fleet.directory)


async def run_trial(
    dsn: str,
    admin_dsn: str,
    fleet: Fleet,
    prefixes: Sequence[Sequence[str]],
    load: Load,
    faults: Faults,
    seconds: float,
) -> None:
    """Start a worker behind each of the command `prefixes`. Exits with 1 if any guarantee is broken."""
    os.environ["QUEUETY_DSN"] = dsn
    async with connected(dsn) as owner:
        await owner.execute(CREATE_EFFECTS)
    async with app, asyncio.TaskGroup() as tasks:
        fleet.members += map(fleet.spawn, prefixes)
        oldest = fleet.members[0].pid
        async with asyncio.timeout(60):
            while len(await app.db.fetch("SELECT FROM queuety.workers")) < len(prefixes):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        keeper = tasks.create_task(fleet.replace_the_dead())
        loading = tasks.create_task(load.run(seconds))
        figures = await faults(seconds)
        calm_since = time.monotonic()
        await fleet.deploy(NEW_VERSION)
        await loading
        await _quiet(admin_dsn, fleet, seconds)
        figures = {**figures, "Seconds to finish afterwards": round(time.monotonic() - calm_since)}
        keeper.cancel()
    await fleet.stop()
    await asyncio.sleep(1)  # for the server to see the connections close
    async with connected(admin_dsn) as admin:
        judge = Judge(load, Evidence(fleet, len(load.kinds), load.timeline), admin)
        await judge.judge_all(oldest)
    rows = {"Minutes of faults": f"{seconds / 60:.3g}", **figures, **judge.figures}
    print(
        table(["Figure", "Value"], [[name[0].upper() + name[1:], str(value)] for name, value in rows.items()])
    )
    findings = [f"{name} ({len(cases)}), such as {cases[:3]}" for name, cases in judge.findings.items()]
    if findings := findings + fleet.findings:
        raise SystemExit("\n".join(f"BROKEN: {finding}" for finding in findings))
    print("Nothing was lost, doubled, overspent or leaked.")


async def _quiet(dsn: str, fleet: Fleet, seconds: float) -> None:
    """Wait for the work that is left, at most about as long again as the load lasted."""
    async with connected(dsn) as admin:
        before, changed_at = None, time.monotonic()
        deadline = changed_at + seconds + 60
        while time.monotonic() < min(changed_at + PATIENCE, deadline):
            if not (left := await admin.fetchval(UNFINISHED, [member.pid for member in fleet.members])):
                return
            if left != before:
                before, changed_at = left, time.monotonic()
            await asyncio.sleep(1)
