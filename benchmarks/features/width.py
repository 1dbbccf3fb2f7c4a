"""One feature at a time, through the API."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from benchmarks.features.rig import Row, calls_a_second, case, per_second, rig, timed
from queuety_async import Context, Event, Rate, State, current

JOBS = 20_000
RUNS = 3000


@case
async def job_features(dsn: str) -> AsyncIterator[Row]:
    async with rig(
        dsn, queue_rate_limits={"rated": Rate(10**9, per=60)}, queue_cost_budgets={"q0": 500}
    ) as r:
        app, pick = r.app, random.Random(0)

        @app.job(backoff=[0])
        async def flaky() -> None:
            if current().attempt == 1:
                raise ValueError("once")

        @app.job
        def plain() -> None:
            pass

        handlers = [app.job(r.empty.function, name=f"handler{n}") for n in range(20)]
        priorities: list[Any] = ["low", "normal", "high"]
        mixed = [
            pick.choice(handlers)
            .options(queue=f"q{n % 3}", priority=pick.choice(priorities), cost_units=pick.randint(1, 5))
            .bind(n)
            for n in range(JOBS)
        ]
        yield per_second(
            "Dispatch: 20 handlers, 3 queues, mixed priorities and costs",
            JOBS / await timed(app.jobs.dispatch_many(mixed)),
        )
        yield per_second("Drain those, one queue under a budget", await r.flush())
        logging.getLogger("queuety").setLevel(logging.ERROR)
        yield per_second("Attempts, half of which fail", await r.drain([flaky.bind()] * JOBS))
        yield per_second(
            "Delayed jobs, once due", await r.drain([r.empty.options(delay=0.001).bind(0)] * JOBS)
        )
        yield per_second("Jobs under a rate", await r.drain([r.empty.options(queue="rated").bind(0)] * JOBS))
        yield per_second("Plain `def` handlers", await r.drain([plain.bind()] * JOBS))
        yield per_second(
            "Dispatch with `unique`", await calls_a_second(RUNS, r.empty.options(unique=True).dispatch)
        )
        yield per_second(
            "Dispatch by name", await calls_a_second(JOBS, lambda n: app.jobs.dispatch("empty", {"key": n}))
        )
        sql = """SELECT count(queuety.dispatch('empty', '{"key": 1}')) FROM generate_series(1, $1::integer)"""
        yield per_second("Dispatch from SQL", JOBS / await timed(app.db.fetch(sql, JOBS)))
        await r.flush()
        yield per_second(
            "`status()` of a job", await calls_a_second(RUNS, lambda n: app.jobs.get(n + 1).status())
        )
        [(finished,)] = await app.db.fetch("SELECT count(*) FROM queuety.job_status")
        yield per_second("Jobs purged", finished / await timed(app.jobs.purge()))


@case
async def handler_features(dsn: str) -> AsyncIterator[Row]:
    uses: dict[str, Callable[[Context], Awaitable[object]]] = {
        "transaction": lambda context: context.transaction(),
        "charge": lambda context: context.charge(1),
        "checkpoint": lambda context: context.checkpoint("key", lambda: 1),
        "emit": lambda context: context.emit("token"),
    }
    async with rig(dsn) as r:

        @r.app.step
        async def use(state: State) -> None:
            await uses[state["use"]](current())

        @r.app.job
        async def talk() -> None:
            for _ in range(RUNS):
                await current().emit("token")

        workflow = r.app.workflow("use").max_spend(9).then(use)
        for name in uses:
            yield per_second(
                f"Steps that call `{name}()`", await r.run_all([workflow.bind({"use": name})] * RUNS)
            )

        async def read(stream: AsyncIterator[object]) -> None:
            assert len([chunk async for chunk in stream]) == RUNS

        job = await talk.dispatch()
        yield per_second(
            "Chunks from one handler, read live",
            RUNS / await timed(asyncio.gather(r.flush(), read(job.stream()))),
        )
        yield per_second("Stored chunks read by `stream()`", RUNS / await timed(read(job.stream())))


@case
async def step_kinds(dsn: str) -> AsyncIterator[Row]:
    async with rig(dsn) as r:
        start, child = r.app.workflow("kind"), r.app.workflow("child").then(r.step)
        kinds = {
            "`then`": start.then(r.step),
            "`parallel` of 3": start.parallel([r.step] * 3),
            "`for_each` of 3": start.for_each("items", r.branch, "results"),
            "`delay`": start.delay(0),
            "`then` and `repeat_until`": start.then(r.step).repeat_until("step", "ok"),
            "`run_workflow`": start.run_workflow(child),
            "`start_agents` of 3 and `wait_for_agents`": start.start_agents("items", child).wait_for_agents(),
        }
        for name, workflow in kinds.items():
            yield per_second(
                f"Runs of one {name}",
                await r.run_all([workflow.bind({"items": [1, 2, 3], "ok": True})] * RUNS),
            )

        waiting = start.wait_for_signal("go")
        yield per_second("Runs dispatched", await calls_a_second(RUNS, lambda _: waiting.dispatch()))
        yield per_second(
            "Runs dispatched with a key",
            await calls_a_second(RUNS, lambda n: waiting.idempotency_key(str(n)).dispatch()),
        )
        runs = await r.app.workflows.dispatch_many([waiting.bind()] * RUNS)
        yield per_second(
            "Signals that end a wait", await calls_a_second(RUNS, lambda n: runs[n].signal("go", {"n": n}))
        )
        yield per_second("`status()` of a run", await calls_a_second(RUNS, lambda n: runs[n].status()))

        @r.app.step
        async def act(state: State, event: Event) -> State:
            return {"_event": "done"}

        chat = (
            r.app.machine("chat").state("idle").on("go", "busy").state("busy").action(act).on("done", "idle")
        )
        machines = await r.app.machines.dispatch_many([chat.bind()] * RUNS)
        yield per_second(
            "Events sent to machines", await calls_a_second(RUNS, lambda n: machines[n].send("go"))
        )
        yield per_second("Machines' actions", await r.flush())
        [(ended,)] = await r.app.db.fetch(
            "SELECT count(*) FROM queuety.workflow_status WHERE status = 'completed'"
        )
        yield per_second("Runs purged", ended / await timed(r.app.workflows.purge()))
