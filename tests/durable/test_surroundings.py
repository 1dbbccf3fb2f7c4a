"""A durable function among the other kinds of work, and what is built on runs."""

import asyncio
import json
from datetime import timedelta

import pytest
import uvloop

from queuety_async import State, current, testing
from queuety_async.app import Queuety
from tests.durable.programs import Interpreter
from tests.support.waiting import eventually
from tests.support.workers import worker_processes


async def test_definitions_machines_and_functions_start_each_other(app, flush):
    door = app.machine("door").state("open").on("close", "closed").state("closed", terminal="completed")

    @app.durable
    async def closer() -> int:
        machine = await door.dispatch({"number": 7})
        await machine.send("close")
        return (await machine.result())["number"]

    @app.step
    async def start(state: State) -> State:
        return {"ids": [(await closer.dispatch()).id]}

    run = await app.workflow("outer").then(start).wait_for_workflows("ids", result_key="results").dispatch({})
    await flush()
    assert list((await run.result(timeout=0))["results"].values()) == [7]
    assert [machine.root_id for machine in await app.machines.list()] == [run.id]


async def test_a_body_needs_no_units_of_its_queue(app, made):
    await app.queues.set_budget("default", 1)
    gate = asyncio.Event()

    @app.job
    async def hog() -> None:
        made.append("hog")
        await gate.wait()

    @app.durable
    async def light() -> None:
        await current().step("open", gate.set)

    async with app.worker():
        await hog.dispatch()
        await eventually(lambda: made)
        await (await light.dispatch()).result(timeout=20)


async def test_each_steps_chunks_say_which_attempt_made_them(app, flush):
    async def talk():
        await current().emit(current().attempt)
        if current().attempt == 1:
            raise OSError("cut off")

    @app.durable
    async def talker() -> None:
        await asyncio.gather(*(current().step(name, talk, backoff=[0]) for name in "ab"))

    run = await talker.dispatch()
    await flush()
    chunks = sorted([(chunk.step, chunk.attempt, chunk.data) async for chunk in run.stream()])
    assert chunks == [("a", 1, 1), ("a", 2, 2), ("b", 1, 1), ("b", 2, 2)]


async def test_retention_takes_a_long_runs_old_jobs_but_never_its_record(app, conn, env, flush, made, note):
    @app.durable
    async def child() -> int:
        return 7

    @app.durable
    async def long() -> list[object]:
        handle = await child.dispatch()
        notes = [await note(str(number)) for number in range(40)]
        await current().wait_for_signal("go")
        return [len(notes), await handle.result()]

    run = await long.dispatch()
    await flush()
    await env.advance(timedelta(days=30))
    await flush()
    assert await conn.fetchval("SELECT count(*) FROM finished_jobs WHERE run_id = $1", run.id) == 0
    await run.signal("go")
    await flush()
    assert (await run.result(timeout=0), len(made)) == ([40, 7], 40)

    exported = json.loads(json.dumps(await run.export()))
    assert exported["result"] == [40, 7]
    assert [entry["output"] for entry in exported["history"] if entry["step_name"] == "note"][1] == "0"

    await env.advance(timedelta(days=30))
    await flush()
    for table in ("runs", "history", "arrivals", "waits", "finished_jobs"):
        assert await conn.fetchval(f"SELECT count(*) FROM {table}") == 0


EVERYTHING = [
    ("task group", ["job", ("anyio group", ["step", "child"]), "sleep"]),
    ("as_completed", [("timeout", "signal"), ("finally", "step"), ("move_on_after", "job")]),
    ("race", ["job", "step", ("semaphore", ["child", "equal job", "equal job"])]),
    ("queue", [("wait_for", "step"), "raise"]),
]


@pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
def test_every_way_to_combine_calls_replays_on_either_loop(queuety_dsn, new_loop):
    app = Queuety()

    @app.job
    async def job(seen: str) -> int:
        return len(seen)

    @app.durable
    async def child(seen: str) -> int:
        return await job(seen)

    @app.durable
    async def main() -> list:
        return await Interpreter(job, child, scale=0.01).main(EVERYTHING)

    async def run_and_replay():
        async with testing.isolated(app, queuety_dsn), app.worker(), app.worker():
            run = await main.dispatch()
            seen = await run.result(timeout=30)
            fork = await run.fork()
            assert await fork.result(timeout=30) == seen
            assert (await fork.status()).budget.cost_units == (await run.status()).budget.cost_units

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(run_and_replay())


SOURCE = """
@app.job
async def pay(amount: int) -> None:
    note("paid")

@app.durable
async def order() -> None:
    await pay(int(os.environ.get("AMOUNT", 10)))
    await current().wait_for_signal("ship")

@app.durable
async def spin() -> None:
    time.sleep(30)
"""


@pytest.mark.slow
async def test_the_command_lists_the_runs_that_would_differ_and_changes_nothing(env, conn):
    async with worker_processes(env.dsn, env.schema, source=SOURCE) as workers:
        start = "from worker_app import *; app.blocking(order.dispatch()); app.blocking(app.worker().flush())"
        assert await (await workers.python("-c", start)).wait() == 0
        revision = await conn.fetchval("SELECT revision FROM runs")
        check = ("-m", "queuety_async", "workflow", "check-replay", "--app", workers.target)
        same, changed = await workers.python(*check), await workers.python(*check, AMOUNT="11")
        assert (await same.wait(), await changed.wait()) == (0, 1)
        assert "Every run in flight can go on." in same.output
        assert "order (no version): The body calls" in changed.output
        assert len(workers.ledger.entries("paid")) == 1
        assert await conn.fetchval("SELECT revision FROM runs") == revision


@pytest.mark.slow
async def test_a_body_that_blocks_the_loop_is_reported_by_name(env):
    async with worker_processes(env.dsn, env.schema, source=SOURCE) as workers:
        await workers.python("-c", "from worker_app import *; app.blocking(spin.dispatch())")
        worker = await workers.start("--lease", 1)
        await worker.prints("The body of 'spin' has blocked the event loop")
