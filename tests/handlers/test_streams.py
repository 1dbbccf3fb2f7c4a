"""`emit()` and `stream()`."""

import asyncio
from contextlib import aclosing

import pytest

from queuety_async import Abort, NotFound, current
from queuety_async.store.sql_source import in_schema
from tests.support.waiting import eventually, holds_someone_up


async def chunks(handle, **options):
    async with asyncio.timeout(20):
        return [chunk async for chunk in handle.stream(**options)]


async def data(handle, **options):
    return [chunk.data for chunk in await chunks(handle, **options)]


@pytest.fixture
def say(app):
    @app.step
    async def say(state, second=None):
        await current().emit(current().workflow_id)

    return say


async def test_a_chunk_arrives_while_its_handler_still_runs(app):
    heard = asyncio.Event()

    @app.step
    async def talk(state):
        await current().emit("first")
        await heard.wait()
        await current().emit({"z": "\x00", "a": None})

    run = await app.workflow("flow").then(talk).dispatch()
    async with app.worker(), aclosing(run.stream()) as stream:
        assert (await anext(stream)).data == "first"
        heard.set()
        assert [chunk.data async for chunk in stream] == [{"z": "\x00", "a": None}]


async def test_a_chunk_says_which_step_branch_and_attempt_it_is_from(app, say):
    @app.step(backoff=[0])
    async def flaky(state):
        await current().emit("try")
        if current().attempt == 1:
            raise ConnectionError

    run = await app.workflow("flow").then(flaky).for_each("items", say).dispatch({"items": [0]})
    async with app.worker():
        found = await chunks(run)

    assert [(chunk.workflow_id, chunk.step, chunk.index, chunk.attempt) for chunk in found] == [
        (run.id, "flaky", None, 1),
        (run.id, "flaky", None, 2),
        (run.id, "say", 0, 1),
    ]


async def test_an_ended_run_replays_all_of_a_long_stream(app):
    @app.step
    async def talk(state):
        await asyncio.gather(*(current().emit(number) for number in range(1000)))

    run = await app.workflow("flow").then(talk).dispatch()
    await app.worker().flush()

    found = await chunks(run)
    assert [chunk.data for chunk in found] == list(range(1000))
    assert await data(run, after=found[997].id) == [998, 999]
    assert await data(run, after=found[-1].id) == []


async def test_the_stream_of_a_failed_run_ends_after_its_compensations(app, say):
    @app.step
    async def fails(state):
        await current().emit("oh no")
        raise Abort("no")

    run = await app.workflow("flow").then(fails, compensate=say).dispatch()
    async with app.worker():
        assert await data(run) == ["oh no", run.id]


async def test_a_cancel_ends_the_stream_of_a_waiting_run(app, say):
    run = await app.workflow("flow").then(say).wait_for_signal("go").dispatch()
    await app.worker().flush()

    async for _ in run.stream():
        await run.cancel()
    assert (await run.status()).status == "cancelled"


async def test_descendants_adds_the_runs_below_and_no_others(app, say):
    leaf = app.workflow("leaf").then(say)
    middle = app.workflow("middle").then(say).run_workflow(leaf)
    flow = app.workflow("root").then(say).start_agents("tasks", middle).wait_for_agents()
    run, _ = await flow.dispatch({"tasks": [1, 2]}), await flow.dispatch({"tasks": [1]})
    async with app.worker():
        whole_tree = await data(run, descendants=True)

    assert sorted(whole_tree) == sorted(
        each.id for each in await app.workflows.list() if each.root_id == run.id
    )
    assert await data(run) == [run.id]
    [child, _] = await app.workflows.list(parent_id=run.id)
    [grandchild] = await app.workflows.list(parent_id=child.id)
    assert await data(app.workflows.get(child.id), descendants=True) == [child.id, grandchild.id]


async def test_a_machine_streams_across_its_actions(app, say):
    chat = app.machine("chat").state("talking").action(say).on("again", "talking").on("bye", "done")
    machine = await chat.state("done", terminal="completed").dispatch()
    replies, found = iter(["again", "again", "bye"]), []
    async with app.worker():
        async for chunk in machine.stream():
            found.append((chunk.workflow_id, chunk.step))
            await machine.send(next(replies))

    assert found == [(machine.id, "talking")] * 3


async def test_an_unknown_run_has_no_stream(app):
    with pytest.raises(NotFound):
        await chunks(app.workflows.get(404))


@pytest.mark.parametrize("shape", ["branches", "children"])
async def test_a_reader_that_keeps_resuming_gets_no_gap_or_repeat(app, open_app, shape):
    everyone, workers = asyncio.Barrier(6), set()

    def talker(owner):
        @owner.step
        async def talk(state, item=None):
            workers.add(owner)
            await everyone.wait()
            for number in range(40):
                await current().emit([state.get("agent_task", item), number])

        return talk

    first, second, third = await open_app(), await open_app(), await open_app()
    talk, *_ = map(talker, (first, second, third))
    flow = first.workflow("flow")
    if shape == "branches":
        flow = flow.for_each("items", talk)
    else:
        flow = flow.start_agents("items", first.workflow("child").then(talk)).wait_for_agents()
    run = app.workflows.get((await flow.dispatch({"items": list(range(6))})).id)

    found = []

    async def read_a_few():
        async with aclosing(run.stream(after=found[-1].id if found else None, descendants=True)) as stream:
            async for chunk in stream:
                found.append(chunk)
                if len(found) % 3 == 0:
                    return True
        return False

    async with first.worker(concurrency=2), second.worker(concurrency=2), third.worker(concurrency=2):
        while await read_a_few():
            pass

    assert len(workers) == 3
    for item in range(6):
        assert [chunk.data[1] for chunk in found if chunk.data[0] == item] == list(range(40))
    assert found == await chunks(run, descendants=True)


async def test_a_chunk_never_overtakes_an_earlier_one_that_has_not_committed(app, env, conn):
    may_emit = asyncio.Event()

    @app.step
    async def talk(state):
        await may_emit.wait()
        await current().emit("later")

    run = await app.workflow("flow").then(talk).dispatch()
    slow_emit = """
        SELECT queuety.emit_chunks(jsonb_build_array(jsonb_build_object(
            'job_id', id, 'claim', claim, 'number', 0, 'data', ARRAY['"earlier"'])))
        FROM jobs WHERE status = 'processing'
    """
    async with app.worker():
        async with conn.transaction():
            await eventually(lambda: conn.fetch(in_schema(slow_emit, env.schema)))
            may_emit.set()
            await holds_someone_up(conn)
        assert await data(run) == ["earlier", "later"]
