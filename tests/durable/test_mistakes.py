"""What a body may not do fails its first test, with the line and the cure."""

import asyncio
import random
import time
from contextlib import suppress

import anyio
import pytest

from queuety_async import InvalidDefinition, InvalidTransition, WorkflowFailed, current


async def a_socket(app, note):
    await asyncio.open_connection("127.0.0.1", 9)


async def a_socket_in_a_task_of_a_library(app, note):
    await anyio.connect_tcp("127.0.0.1", 9)


async def an_unawaited_argument(app, note):
    await note(note("inner"))


async def a_thread(app, note):
    await asyncio.to_thread(print)


async def a_thread_of_anyio(app, note):
    await anyio.to_thread.run_sync(pytest.fail)


async def a_process(app, note):
    await asyncio.create_subprocess_exec("true")


async def a_charge(app, note):
    await current().charge(1)


async def a_transaction(app, note):
    await current().transaction()


async def no_await(app, note):
    note("lost")


async def a_task_that_is_left(app, note):
    asyncio.create_task(note("lost"))  # noqa: RUF006


async def an_unstorable_argument(app, note):
    await note(object())


async def an_unstorable_step(app, note):
    await current().step("odd", object)


async def a_coroutine_for_a_step(app, note):
    await current().step("sleep", asyncio.sleep(1))


async def a_job_in_a_step(app, note):
    await current().step("sneaky", lambda: note("unrecorded"))


async def the_clock(app, note):
    await note(str(time.perf_counter_ns()))


async def a_random_branch(app, note):
    await current().step(f"step {random.random()}", lambda: 1)


async def an_outside_event(app, note):
    await asyncio.Event().wait()


async def unordered_coroutines(app, note):
    for each in asyncio.as_completed({no_await(app, note)}):
        await each


async def a_stream(app, note):
    async for _ in app.workflows.get(1).stream():
        pass


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (a_socket, r"can't use the network.*current\(\).step"),
        (a_socket_in_a_task_of_a_library, r"can't use the network.*current\(\).step"),
        (an_unawaited_argument, "Await it first"),
        (a_thread, r"can't use a thread.*current\(\).step"),
        (a_thread_of_anyio, r"can't use a thread.*current\(\).step"),
        (a_process, r"can't run a process.*current\(\).step"),
        (a_charge, r"can't charge\(\).*current\(\).step"),
        (a_transaction, r"can't begin a transaction\(\).*current\(\).step"),
        (no_await, "was never awaited.*dispatch"),
        (a_task_that_is_left, "was never awaited.*dispatch"),
        (an_unstorable_argument, "The arguments of 'note'"),
        (an_unstorable_step, "The result of the step 'odd'"),
        (a_coroutine_for_a_step, "takes a function.*lambda"),
        (a_job_in_a_step, "Call the job from the function's body"),
        (the_clock, "not repeatable.*had other arguments.*in a step"),
        (a_random_branch, "not repeatable.*was made only once"),
        (an_outside_event, "waits for something that is not recorded"),
        (unordered_coroutines, "Give it a list"),
        (a_stream, r"current\(\).step"),
    ],
)
async def test_a_mistake_names_its_line_and_its_cure(app, flush, made, note, mistake, cure):
    @app.durable
    async def mistaken() -> None:
        await mistake(app, note)

    run = await mistaken.dispatch()
    await flush()
    message = (await run.status()).error.partition("\n")[0]
    assert f"test_mistakes.py, line {mistake.__code__.co_firstlineno + 1}" in message
    with pytest.raises(WorkflowFailed, match=cure):
        await run.result()
    assert made == []


@pytest.mark.parametrize("mistake", [a_socket, a_thread, a_charge])
async def test_a_refusal_fails_the_run_although_the_body_catches_it(app, flush, made, note, mistake):
    is_mended = False

    @app.durable
    async def forgiving() -> str:
        await note("before")
        with suppress(Exception):
            if not is_mended:
                await mistake(app, note)
        return await note("after")

    run = await forgiving.dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match="A durable function can't"):
        await run.result(timeout=0)
    assert made == ["before"]

    is_mended = True
    await run.retry()
    await flush()
    assert (await run.result(timeout=0), made) == ("AFTER", ["before", "after"])


async def test_a_call_that_was_never_awaited_is_noticed_at_start_over(app, flush, note):
    @app.durable
    async def forgetful(is_first: bool) -> None:
        if is_first:
            note("lost")
            forgetful.start_over(False)

    run = await forgetful.dispatch(True)
    await flush()
    with pytest.raises(WorkflowFailed, match="never awaited"):
        await run.result(timeout=0)


async def test_an_event_of_another_loop_is_named_with_its_cure(app, flush):
    shared = asyncio.Event()
    with suppress(TimeoutError):
        await asyncio.wait_for(shared.wait(), 0.001)

    @app.durable
    async def sharing() -> None:
        await shared.wait()

    run = await sharing.dispatch()
    await flush()
    line = sharing.function.__code__.co_firstlineno + 2
    with pytest.raises(WorkflowFailed, match=rf"test_mistakes.py, line {line}\).*Make it in the body"):
        await run.result(timeout=0)


async def test_a_wait_for_a_task_that_has_died_names_its_error_and_can_be_retried(app, flush, made):
    @app.job(max_attempts=1)
    async def flaky() -> None:
        made.append("flaky")
        if len(made) == 1:
            raise ValueError("down")

    @app.durable
    async def pool() -> None:
        done = asyncio.Event()

        async def work():
            await flaky()
            done.set()

        asyncio.create_task(work())  # noqa: RUF006
        await done.wait()

    run = await pool.dispatch()
    await flush()
    with pytest.raises(WorkflowFailed, match=r"one of its tasks failed with JobFailed.*down.*TaskGroup"):
        await run.result(timeout=0)
    await run.retry()
    await flush()
    await run.result(timeout=0)


async def test_a_result_from_the_clock_and_a_body_that_spins_fail_their_runs(app, flush):
    @app.durable
    async def stamped() -> int:
        return time.perf_counter_ns()

    @app.durable
    async def spinning() -> None:
        while True:  # noqa: ASYNC110
            await asyncio.sleep(0)

    runs = await stamped.dispatch(), await spinning.dispatch()
    await flush()
    assert "gave different results" in (await runs[0].status()).error
    assert "without waiting for a call or a timer" in (await runs[1].status()).error


async def test_what_would_skip_the_record_is_refused(app, flush, note):
    @app.job
    def plain() -> None: ...

    @app.job(max_attempts=1)
    async def stepping() -> None:
        await current().step("step", print)

    @app.durable
    async def direct() -> None:
        plain()

    with pytest.raises(InvalidTransition, match=r"only in the body.*direct.dispatch"):
        await direct()
    with pytest.raises(InvalidTransition, match=r"only in the body.*dispatch"):
        await note.options(priority="high")("text")
    run, job = await direct.dispatch(), await stepping.dispatch()
    await flush()
    assert "Use `await plain.options()(...)`" in (await run.status()).error
    assert "only in the body of a durable function" in (await job.status()).error


def test_a_wrong_declaration_is_refused(queuety_app):
    async def fine() -> None: ...

    with pytest.raises(InvalidDefinition, match="must be an `async def`"):
        queuety_app.durable(lambda: None)
    with pytest.raises(InvalidDefinition, match="has no option 'max_attempts'"):
        queuety_app.durable(fine, max_attempts=2)
    with pytest.raises(InvalidDefinition, match="max_transitions"):
        queuety_app.durable(fine, max_transitions=0)


async def test_a_task_of_the_body_that_exits_fails_the_run(app, flush):
    async def exits():
        raise SystemExit(3)

    @app.durable
    async def gathers() -> None:
        await asyncio.gather(exits())

    run = await gathers.dispatch()
    await flush()
    assert (await run.status()).error.startswith("SystemExit: 3")
