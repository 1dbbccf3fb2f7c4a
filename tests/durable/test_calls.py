"""Jobs, steps, children and the app's own calls, from a body."""

import asyncio
from datetime import UTC, datetime

import msgspec
import pytest

from queuety_async import Abort, JobFailed, NotFound, RetryLater, State, WorkflowFailed, current
from tests.support.waiting import eventually, reaches


class Quote(msgspec.Struct):
    price: int
    until: datetime


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


async def test_results_keep_their_types_and_no_call_is_made_again(app, env, flush, made):
    @app.job
    async def quote(item: str) -> Quote:
        made.append(item)
        return Quote(5, NOON)

    @app.durable(version="1")
    async def order(item: str) -> tuple[Quote, datetime]:
        offer = await quote(item)
        stamp = await current().step("stamp", lambda: made.append("stamp") or NOON, type=datetime)
        await asyncio.sleep(3600)
        assert (type(offer), type(stamp)) == (Quote, datetime)
        return offer, stamp

    run = await order.dispatch("tea")
    await flush()
    await env.advance(3600)
    await flush()

    assert await run.result() == (Quote(5, NOON), NOON)
    assert made == ["tea", "stamp"]
    status = await run.status()
    assert (status.name, status.definition_version, status.state) == ("order", "1", {"item": "tea"})
    assert (status.budget.transitions, status.budget.cost_units) == (3, 1)
    assert (await app.workflows.get(run.id).result())[0]["price"] == 5
    numbered = [(entry.number, entry.step_name) for entry in await run.timeline() if entry.number]
    assert numbered == [(1, "quote"), (2, "stamp"), (3, "3600")]


@pytest.mark.parametrize("wrap", [asyncio.ensure_future, asyncio.shield, asyncio.gather])
async def test_the_set_that_wait_returns_has_the_same_order_on_a_replay(app, flush, made, note, wrap):
    @app.durable
    async def unordered() -> None:
        done, _ = await asyncio.wait([wrap(note(str(number))) for number in range(12)])
        await note(repr([each.result() for each in done]))
        await current().wait_for_signal("go")

    run = await unordered.dispatch()
    await flush()
    await run.signal("go")
    await flush()
    await run.result(timeout=0)
    assert len(made) == 13


async def test_a_call_is_a_real_job_that_its_group_admits(app, flush):
    await app.groups.set_budget("model", 2)
    running, most = set(), []

    @app.job(concurrency_group="model")
    async def ask(number: int) -> int:
        running.add(number)
        most.append(len(running))
        await asyncio.sleep(0.005)
        running.discard(number)
        return number * 2

    @app.durable
    async def survey() -> list[int]:
        return await asyncio.gather(*map(ask, range(12)))

    run = await survey.dispatch()
    async with app.worker():
        assert await run.result(timeout=20) == [number * 2 for number in range(12)]
    assert max(most) == 2
    assert [job.workflow_id for job in await app.jobs.list(name="ask")] == [run.id] * 12


async def test_a_plain_def_is_awaited_through_its_options_and_outside_a_body_is_just_called(app, flush):
    @app.job
    def double(number: int) -> int:
        return number * 2

    @app.durable
    async def twice() -> int:
        return await double.options(priority="high")(await double.options()(1))

    run = await twice.dispatch()
    await flush()
    assert (await run.result(), double(4)) == (4, 8)


async def test_a_failure_is_raised_at_its_await_and_again_on_a_replay(app, flush, made):
    @app.job(max_attempts=2, backoff=[0])
    async def broken() -> None:
        made.append(current().attempt)
        raise OSError("no route")

    @app.durable
    async def careful() -> str:
        try:
            await broken()
        except JobFailed as error:
            await current().wait_for_signal("go")
            return str(error)
        return "not reached"

    run = await careful.dispatch()
    await flush()
    await run.signal("go")
    await flush()
    assert "OSError: no route" in await run.result()
    assert made == [1, 2]


async def test_what_the_body_does_not_catch_fails_the_run_with_its_traceback(app, flush):
    @app.durable
    async def careless() -> float:
        return 1 / await current().step("zero", lambda: 0)

    run = await careless.dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match=r"(?s)ZeroDivisionError.*test_calls.py.*in careless"):
        await run.result()


async def test_a_step_is_tried_again_after_its_backoff_and_holds_no_job_meanwhile(app, env, flush, made):
    def flaky():
        made.append(current().attempt)
        raise RetryLater(10) if len(made) == 1 else OSError("down")

    @app.durable
    async def patient() -> None:
        await current().step("flaky", flaky, max_attempts=2, backoff=[60])

    run = await patient.dispatch()
    for wait, attempts in ((0, [1]), (10, [1, 1]), (50, [1, 1]), (10, [1, 1, 2])):
        await env.advance(wait)
        await flush()
        assert made == attempts
        assert not await app.jobs.list(status="pending")
    with pytest.raises(WorkflowFailed, match="JobFailed: The step 'flaky' failed: OSError: down"):
        await run.result()


@pytest.mark.parametrize("timeout", [0.02, 600])
async def test_a_step_times_out_by_the_real_clock_and_by_the_databases(app, env, made, timeout):
    async def hang():
        made.append("began")
        await asyncio.Event().wait()

    @app.durable
    async def slow() -> None:
        await current().step("hang", hang, timeout=timeout, max_attempts=1)

    run = await slow.dispatch()
    async with app.worker():
        await eventually(lambda: made)
        if timeout > 1:
            await env.advance(601)
        with pytest.raises(WorkflowFailed, match="ran past its timeout"):
            await run.result(timeout=20)


async def test_a_step_commits_its_writes_with_its_result_or_not_at_all(app, conn, env, flush):
    await conn.execute("CREATE TABLE notes (text text)")

    async def write(text):
        connection = await current().transaction()
        await connection.execute(f"INSERT INTO {env.schema}.notes VALUES ($1)", text)
        if text == "bad":
            raise Abort("no")
        return text

    @app.durable
    async def writer() -> list[str]:
        steps = [current().step("write", lambda text=text: write(text)) for text in ("a", "bad", "b")]
        results = await asyncio.gather(*steps, return_exceptions=True)
        await current().wait_for_signal("go")
        return [each if isinstance(each, str) else type(each).__name__ for each in results]

    run = await writer.dispatch()
    await flush()
    await run.signal("go")
    await flush()
    assert await run.result() == ["a", "JobFailed", "b"]
    assert await conn.fetchval("SELECT array_agg(text ORDER BY text) FROM notes") == ["a", "b"]


async def test_children_are_runs_of_their_own(app, flush, note):
    @app.step
    async def greet(state: State) -> State:
        return {"greeting": f"hello {state['name']}"}

    greeting = app.workflow("greeting").then(greet)

    @app.durable
    async def child(text: str) -> str:
        if text == "bad":
            raise ValueError("bad child")
        return await note(text)

    @app.durable
    async def parent() -> list[object]:
        results = await asyncio.gather(child("a"), child("b"), greeting({"name": "Ana"}))
        try:
            await child("bad")
        except WorkflowFailed as error:
            return [*results, "bad child" in str(error)]
        return []

    run = await parent.dispatch()
    await flush()
    assert await run.result() == ["A", "B", {"name": "Ana", "greeting": "hello Ana"}, True]
    assert (
        len(await app.workflows.list(parent_id=run.id)) == (await run.status()).budget.started_workflows == 4
    )


async def test_the_apps_own_calls_are_made_once_and_come_back_as_they_were(app, flush, made, note):
    @app.durable
    async def listener() -> Quote:
        return await current().wait_for_signal("quote", type=Quote)

    @app.durable
    async def busy() -> list[object]:
        job = await note.dispatch("one")
        [other] = await app.jobs.dispatch_many(note.bind(text) for text in ["two"])
        run = await listener.dispatch()
        await current().emit("started")
        await current().put_artifact("draft", {"words": 3})
        await run.signal("quote", Quote(7, NOON))
        quotes = await asyncio.gather(run.result(), run.result())
        status = await run.status()
        try:
            await app.jobs.get(999_999).status()
        except NotFound:
            await current().wait_for_signal("go")
        return [
            await job.result(),
            await other.result(),
            [quote.price for quote in quotes],
            status.finished_at > status.created_at,
            await current().get_artifact("draft"),
        ]

    run = await busy.dispatch()
    await flush()
    await run.signal("go")
    await flush()
    assert await run.result() == ["ONE", "TWO", [7, 7], True, {"words": 3}]
    assert made == ["one", "two"]
    assert [chunk.data async for chunk in run.stream()] == ["started"]
    [started] = await app.workflows.list(name="listener")
    assert started.parent_id == run.id


async def test_a_wait_for_a_jobs_result_needs_no_worker_and_raises_its_failure(app, env, flush):
    @app.job(max_attempts=1)
    async def later() -> None:
        raise OSError("gone")

    @app.durable
    async def waiter() -> str:
        job = await later.options(delay=3600).dispatch()
        with pytest.raises(TimeoutError, match="did not end within 60"):
            await job.result(timeout=60)
        with pytest.raises(JobFailed) as failure:
            await job.result()
        return str(failure.value)

    run = await waiter.dispatch()
    for wait in (0, 60, 3600):
        await env.advance(wait)
        await flush()
    assert "OSError: gone" in await run.result(timeout=0)


async def test_a_body_hears_of_a_signal_while_its_step_is_running(app, made):
    async def endless():
        made.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            made.append("stopped")

    @app.durable
    async def interruptible() -> None:
        step = asyncio.create_task(current().step("endless", endless))
        await current().wait_for_signal("stop")
        step.cancel()
        await current().step("after", lambda: made.append("after"))

    run = await interruptible.dispatch()
    async with app.worker():
        await eventually(lambda: made)
        await run.signal("stop")
        await run.result(timeout=20)
    assert made == ["began", "stopped", "after"]


async def test_functions_that_wait_take_no_slot(app, note):
    @app.durable
    async def waiting(number: int) -> str:
        await current().wait_for_signal("go")
        return await note(str(number))

    runs = await app.workflows.dispatch_many(waiting.bind(number) for number in range(5))
    async with app.worker(concurrency=1):
        for run in runs:
            await reaches(run, "waiting_for_signal")
        for number, run in reversed(list(enumerate(runs))):
            await run.signal("go")
            assert await run.result(timeout=20) == str(number)


async def test_several_workers_share_one_functions_calls(app, made, note):
    @app.durable
    async def wide() -> int:
        async def branch(number):
            for round in range(3):
                await note(f"{number}.{round}")
                await current().step("local", lambda: made.append("step"))

        await asyncio.gather(*map(branch, range(15)))
        return 1

    run = await wide.dispatch()
    async with app.worker(concurrency=3), app.worker(concurrency=3), app.worker(concurrency=3):
        await run.result(timeout=30)
    assert (len(made), len(set(made))) == (90, 46)
