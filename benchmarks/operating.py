"""What operating a large installation costs: lookups, views, pages, commands, and an open dashboard.

Run it with `python -m benchmarks.operating`. At `--scale 1` the database holds a million finished
jobs, a million waiting, 100,000 runs, a million ledger rows, and 10,000 accounts with a schedule each.
Filling it takes a while, so `--keep DIRECTORY` keeps it for the next run.
"""

import argparse
import asyncio
import os
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import httpx
import uvloop

from benchmarks.harness.child import Child, child, in_background
from benchmarks.harness.output import figure, table
from benchmarks.harness.server import SETTINGS, connected, describe, postgres
from benchmarks.harness.timing import now
from queuety_async import Allowance, Queuety, State
from queuety_async.dashboard import serve
from queuety_async.localdb import LocalPostgres

MODULE = "benchmarks.operating"
FILL = Path(__file__).with_suffix(".sql").read_text()
QUEUETY = Path(sys.executable).with_name("queuety")
PARTS = ("reads", "pages", "commands", "drain")
PERMITS = 500
REFRESH = 2
"""The seconds between an open page's requests, at their most frequent."""

VIEWS = {
    "job_status": "ORDER BY id DESC LIMIT 100",
    "waiting_jobs": "ORDER BY id LIMIT 100",
    "queue_status": "",
    "budget_usage": "",
    "workflow_status": "ORDER BY id DESC LIMIT 100",
    "workflow_events": "WHERE workflow_id = 2",
    "machine_status": "ORDER BY id DESC LIMIT 100",
    "handler_stats": "WHERE minute > now() - interval '1 hour'",
    "worker_status": "",
    "spend_ledger": "ORDER BY id DESC LIMIT 100",
    "account_status": "ORDER BY account LIMIT 100",
}
PAGES = [
    *("", "?period=24h", "budgets", "waiting", "jobs", "jobs/1", "jobs?run=2", "jobs?name=absent"),
    *(f"jobs?status={status}" for status in ("scheduled", "processing", "completed", "buried", "cancelled")),
    *("workflows", "workflows?status=failed", "workflows?tag=tenant=t7", "runs/2", "machines"),
    *(
        "schedules",
        "workers",
        "handlers",
        "waiting?name=tenant:9",
        "waiting?name=absent",
        "budgets?name=tenant:9",
    ),
    *(
        "budgets?name=absent",
        "jobs?group=tenant:9",
        "workflows?name=absent",
        "runs/2/children",
        "jobs?account=tenant:9",
        "accounts",
    ),
    *("accounts?name=tenant:9", "account?name=tenant:0", "account?name=tenant:9", "charges", "charges?run=2"),
    *("charges?account=tenant:0&status=unsettled", "charges?label=model=absent"),
    *(
        "permits",
        "permits?name=tenant:9",
        "schedules?name=tenant:9",
        "jobs?key=tenant:9",
        "jobs?tag=tenant=t7",
    ),
    *("jobs?status=completed&account=tenant:9", "jobs?status=completed&tag=tenant=t7"),
    *("runs/3", "runs/3/children", "charges?run=3", "workflows?account=tenant:9", "accounts?sort=name"),
    *("all/jobs/retry?status=buried&before=9999999", "all/jobs/cancel?before=9999999"),
    *("all/jobs/cancel?group=tenant:9&before=9999999", "all/workflows/cancel?before=9999999"),
    *(
        f"all/jobs/cancel?{filter}&before=9999999"
        for filter in ("name=absent", "account=tenant:9", "tag=tenant=t7", "key=tenant:9", "status=scheduled")
    ),
    "all/jobs/cancel?status=pending&name=nothing&queue=default&group=absent&before=9999999",
]
COMMANDS = [
    *("--version", "job list", "job list --status buried", "job show 1", "job explain {waiting}"),
    *("workflow list", "workflow status 2", "workflow timeline 2", "workflow export 2", "machine list"),
    *("queue list", "group list", "schedule list", "worker list", "handler list", "top", "doctor"),
    *("account list", "account show tenant:0", "account charges tenant:0", "workflow tree 2"),
    *("permit list", "job waiting", "job blocked", "account busiest"),
]

handled = 0


def build(dsn: str) -> Queuety:
    app = Queuety(
        dsn,
        queue_cost_budgets={"providers": 20},
        group_cost_budgets={"tenant:*": 6},
        allowances={"tenant:*": Allowance(10**8, per="month")},
    )

    @app.job
    async def nothing(n: int) -> None:
        global handled
        handled += 1

    return app


async def fill(app: Queuety, dsn: str, scale: float) -> None:
    @app.step
    async def draft(state: State) -> State:
        return {"text": "words " * 20}

    await app.workflow("report").max_spend(10_000).then(draft).then(draft).dispatch({"topic": "queues"})
    await app.worker().flush()
    async with connected(dsn) as admin:
        await admin.execute(f"SET fill.jobs = {round(1e6 * scale)}; SET fill.runs = {round(1e5 * scale)}")
        await admin.execute(f"SET fill.accounts = {round(1e4 * scale)}")
        await admin.execute(FILL)
        await admin.execute("VACUUM ANALYZE")
        await admin.execute("CHECKPOINT")


async def start_dashboard(dsn: str) -> str:
    """In a child."""
    url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    in_background(serve(build(dsn), port=0, on_ready=url.set_result))
    return await url


async def drain(dsn: str, seconds: float) -> float:
    """In a child: the jobs a second that one worker takes from the longest lane."""
    async with build(dsn) as app, app.worker(queues=["default"]):
        await asyncio.sleep(0.2)
        before, began = handled, now()
        await asyncio.sleep(seconds)
        return (handled - before) / (now() - began)


async def timed(what: str, target_ms: float, rounds: int, work: Callable[[], Awaitable[object]]) -> list[str]:
    times = []
    for _ in range(rounds):
        began = now()
        await work()
        times.append((now() - began) * 1000)
    median = statistics.median(times)
    return [
        what,
        figure(min(times)),
        figure(median),
        f"{target_ms:g}",
        "" if median < target_ms else "missed",
    ]


async def time_reads(app: Queuety, waiting_id: int) -> list[list[str]]:
    lookups = {
        "a finished job's status": app.jobs.get(1).status,
        "a waiting job's status": app.jobs.get(waiting_id).status,
        "a waiting job's reason": app.jobs.get(waiting_id).explain,
        "a run's status": app.workflows.get(2).status,
    }
    rows = [await timed(what, 5, 50, lookup) for what, lookup in lookups.items()]
    for view, rest in VIEWS.items():
        read = partial(app.db.fetch, f"SELECT * FROM queuety.{view} {rest}")
        rows.append(await timed(f"view {view}", 500, 3, read))
    return rows


async def get(client: httpx.AsyncClient, path: str) -> None:
    (await client.get(path)).raise_for_status()


async def run_command(dsn: str, command: str, environment: dict[str, str]) -> None:
    words = command.split() + ([] if command == "--version" else ["--json", "--dsn", dsn])
    done = await anyio.run_process([QUEUETY, *words], check=False, env=environment)
    if not done.stdout:  # not its exit code: doctor rightly finds that no worker runs
        raise RuntimeError(f"queuety {command} failed: {done.stderr.decode()}")


async def time_commands(dsn: str, waiting_id: int) -> list[list[str]]:
    """Each is a whole process, with its bytecode compiled, as that of an installed package is."""
    with TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        await run_command(dsn, "top", environment)
        commands = [pattern.format(waiting=waiting_id) for pattern in COMMANDS]
        return [
            await timed(f"queuety {command}", 500, 3, partial(run_command, dsn, command, environment))
            for command in commands
        ]


async def slowdown(worker: Child, client: httpx.AsyncClient, dsn: str, pairs: int) -> str:
    """Drains with and without the overview open, in turn and each first in turn, so that drift hits both."""

    async def watch() -> None:
        while True:
            await asyncio.sleep(REFRESH / 2)
            await get(client, "")
            await asyncio.sleep(REFRESH / 2)

    rates: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(2 * pairs):
        is_open = turn % 4 in (1, 2)
        async with anyio.create_task_group() as tasks:
            if is_open:
                tasks.start_soon(watch)
            rates[is_open].append(await worker.call("drain", dsn, REFRESH))
            tasks.cancel_scope.cancel()
    if not all(rates[False] + rates[True]):
        return "The backlog ran out during the drains. Raise --scale, or lower --pairs."
    alone, watched = (statistics.median(rates[is_open]) for is_open in (False, True))
    return (
        f"A drain runs at {figure(alone)} jobs/s alone ({figure(min(rates[False]))} to "
        f"{figure(max(rates[False]))}), and {figure(watched)} with the overview open: "
        f"{1 - watched / alone:.1%} slower (target: under 10%)."
    )


@asynccontextmanager
async def permits_in_use(app: Queuety) -> AsyncIterator[None]:
    """Most of them are held, and the rest wait for their tenant's budget."""

    async def hold(tenant: int) -> None:
        async with app.permit(uses={f"tenant:{tenant}": 1}):
            await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        for number in range(PERMITS):
            tasks.start_soon(hold, number % (PERMITS // 10))
        await asyncio.sleep(1)
        yield
        tasks.cancel_scope.cancel()


async def measure(dsn: str, parts: list[str], pairs: int) -> None:
    async with (
        build(dsn) as app,
        child(MODULE) as dashboard,
        child(MODULE) as worker,
        httpx.AsyncClient(timeout=60, trust_env=False) as client,
    ):
        link = await dashboard.call("start_dashboard", dsn)
        await client.get(link)  # This leaves the token in a cookie.
        client.base_url = link.partition("?")[0]
        [waiting] = await app.jobs.list(status="pending", limit=1)
        async with permits_in_use(app):
            rows = await time_reads(app, waiting.id) if "reads" in parts else []
            if "pages" in parts:
                rows += [await timed(f"page /{path}", 200, 3, partial(get, client, path)) for path in PAGES]
            if "commands" in parts:
                rows += await time_commands(dsn, waiting.id)
        print(table(["What", "Best, ms", "Median, ms", "Target, ms", ""], rows), end="\n\n", flush=True)
        if "drain" in parts:
            print(await slowdown(worker, client, dsn, pairs))


async def run(dsn: str, scale: float, parts: list[str], pairs: int) -> None:
    for name, value in (await describe(dsn, {})).items():
        print(f"{name}: {value}")
    began = now()
    async with build(dsn) as app:
        if not await app.jobs.list(limit=1):
            await fill(app, dsn, scale)
            print(f"Filled at scale {scale:g} in {now() - began:.0f} s.", flush=True)
    if parts:
        await measure(dsn, parts, pairs)


@contextmanager
def kept_postgres(directory: Path) -> Iterator[str]:
    server = LocalPostgres(directory, settings=SETTINGS)
    server.start()
    try:
        yield server.dsn
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the size of everything")
    parser.add_argument("--pairs", type=int, default=4, help="drains with and without a dashboard")
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="with no part, only fill")
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="keep the database here, or use it again"
    )
    options = parser.parse_args()
    if not options.scale >= 0.001 or options.pairs < 1:
        parser.error("--scale must be at least 0.001, and --pairs at least 1")
    with kept_postgres(options.keep) if options.keep else postgres({}) as dsn:
        uvloop.run(run(dsn, options.scale, options.only, options.pairs))


if __name__ == "__main__":
    main()
