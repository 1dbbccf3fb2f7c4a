"""Timers, signals, cancels and pauses."""

import asyncio
import gc

import anyio
import pytest

from queuety_async import InvalidTransition, WorkflowFailed, current
from tests.support.waiting import eventually, reaches

DAY = 86_400


@pytest.fixture
def review(app):
    @app.durable
    async def review() -> object:
        try:
            async with asyncio.timeout(3 * DAY):
                return await current().wait_for_signal("review")
        except TimeoutError:
            return "late"

    return review


async def test_whichever_came_first_wins_however_late_a_worker_looks(env, flush, review):
    early, in_time, late = [await review.dispatch() for _ in range(3)]
    await early.signal("review", {"ok": 1})
    await flush()
    assert await early.result() == {"ok": 1}
    waiting = await late.status()
    assert (waiting.status, waiting.current_step_name) == ("waiting_for_signal", "review")
    assert (waiting.wake_at - await env.now()).total_seconds() == pytest.approx(3 * DAY, abs=30)

    await env.advance(2 * DAY)
    await in_time.signal("review", {"ok": 2})
    await env.advance(2 * DAY)
    await late.signal("review", {"ok": 3})
    await flush()
    assert (await in_time.result(), await late.result()) == ({"ok": 2}, "late")


async def test_signals_are_taken_in_order_also_those_sent_for_a_later_wait(app, note):
    @app.durable
    async def chat() -> list[int]:
        await current().wait_for_signal("open")
        await note("opened")
        return [(await current().wait_for_signal("message"))["n"] for _ in range(3)]

    run = await chat.dispatch()
    async with app.worker():
        await reaches(run, "waiting_for_signal")
        for name, number in (("message", 1), ("open", 0), ("message", 2), ("message", 3)):
            await run.signal(name, {"n": number})
        assert await run.result(timeout=20) == [1, 2, 3]


@pytest.mark.parametrize("are_early", [False, True])
async def test_two_waits_for_one_name_fail_the_run_until_each_has_its_own(app, flush, note, made, are_early):
    names = dict.fromkeys("AB", "approval")

    async def ask(order):
        await note(order)
        return (await current().wait_for_signal(names[order]))["for"]

    @app.durable
    async def refunds() -> list[object]:
        if are_early:
            waits = map(current().wait_for_signal, names.values())
            return [answer["for"] for answer in await asyncio.gather(*waits)]
        return await asyncio.gather(ask("A"), ask("B"), return_exceptions=True)

    run = await refunds.dispatch()
    for order in "BA" * are_early:
        await run.signal("approval", {"for": order})
    await flush()
    with pytest.raises(WorkflowFailed, match=r"'approval' \(.*line \d+\) while it already.*name of its own"):
        await run.result(timeout=0)

    names.update(A="approval:A", B="approval:B")
    await run.retry()
    for order in "BA":
        await run.signal(f"approval:{order}", {"for": order})
    await flush()
    assert await run.result(timeout=0) == ["A", "B"]
    assert sorted(made) == ([] if are_early else ["A", "B"])


async def test_a_wait_that_timed_out_or_was_cancelled_frees_its_name(app, env, flush, note):
    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(current().wait_for_signal("go"))

    @app.durable
    async def patient() -> list[object]:
        with anyio.move_on_after(60):
            await current().wait_for_signal("go")
        earlier = asyncio.create_task(in_a_group())
        await note("asked")
        earlier.cancel()  # Its wait ends only after the next one has begun.
        return [await current().wait_for_signal("go") for _ in range(2)]

    run = await patient.dispatch()
    await flush()
    await env.advance(60)
    await flush()
    for number in (1, 2):
        await run.signal("go", {"n": number})
        await flush()
    assert await run.result(timeout=0) == [{"n": 1}, {"n": 2}]


async def test_a_timeout_cancels_its_job_and_frees_what_that_held(app, env, flush, note):
    @app.job(cost_units=4)
    async def slow() -> None: ...

    @app.durable(max_cost_units=4)
    async def hurried() -> str:
        with anyio.move_on_after(60):
            await slow.options(delay=DAY)()
        return await note.options(cost_units=4)("instead")

    run = await hurried.dispatch()
    await flush()
    await env.advance(60)
    await flush()
    assert await run.result() == "INSTEAD"
    assert [job.status for job in await app.jobs.list(name="slow")] == ["cancelled"]


async def test_a_timer_counts_from_when_the_body_set_it_not_from_when_its_news_came(app, env, flush):
    @app.durable
    async def slow_start() -> None:
        await current().wait_for_signal("go")
        await asyncio.sleep(60)

    run = await slow_start.dispatch()
    await flush()
    await run.signal("go")
    await env.advance(DAY)
    await flush()
    assert (await run.status()).status == "running"
    await env.advance(60)
    await flush()
    await run.result(timeout=0)


async def test_a_cancel_is_raised_at_the_await_and_cleanup_runs_durably_children_first(
    app, env, flush, made, note
):
    @app.durable
    async def child() -> None:
        try:
            await asyncio.sleep(DAY)
        finally:
            await asyncio.sleep(60)
            await note("child undone")

    @app.durable
    async def trip() -> None:
        await note("booked")
        try:
            await asyncio.gather(child(), note.options(delay=30)("never"))
        except asyncio.CancelledError:
            await note(f"refunded: {current().error}")
            raise

    run = await trip.dispatch()
    await flush()
    await run.cancel()
    await run.cancel()
    await flush()
    assert (await run.status()).status == "compensating"
    await env.advance(60)
    await flush()
    assert made == ["booked", "child undone", "refunded: cancel() was called."]
    with pytest.raises(WorkflowFailed, match=r"was cancelled: cancel\(\) was called.$"):
        await run.result()


async def test_every_task_of_a_cancelled_gather_finishes_its_cleanup(app, flush, made, note):
    async def part(name, things):
        try:
            await current().wait_for_signal(name)
        finally:
            for thing in things:
                await asyncio.gather(note(thing))

    @app.durable
    async def both() -> None:
        asyncio.create_task(part("in the background", "z"))  # noqa: RUF006
        await asyncio.gather(part("short", ""), part("long", "abc"))

    run = await both.dispatch()
    await flush()
    await run.cancel()
    await flush()
    assert ((await run.status()).status, made) == ("cancelled", list("abcz"))


async def test_cleanup_begins_only_when_the_cancelled_step_has_stopped(app, made, note):
    async def endless():
        made.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            made.append("stopped")

    @app.durable
    async def work() -> None:
        try:
            await current().step("endless", endless)
        finally:
            await note("undone")
            raise OSError("cleanup broke")

    run = await work.dispatch()
    async with app.worker():
        await eventually(lambda: made)
        await run.cancel()
        status = await reaches(run, "cancelled")
    assert made == ["began", "stopped", "undone"]
    assert "Then its cleanup failed: OSError: cleanup broke" in status.error


@pytest.mark.slow
async def test_a_cancel_does_not_cut_short_a_job_that_is_already_stopping_its_steps(app, made, note, caplog):
    async def endless():
        made.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(2)  # The job hears of the cancel meanwhile.
            made.append("stopped")

    async def ticks():
        while True:  # The refusal of one of these results tells the job first.
            await current().step("tick", lambda: asyncio.sleep(0.01))

    @app.durable
    async def work() -> None:
        try:
            await asyncio.gather(current().step("endless", endless), ticks())
        finally:
            await note("undone")

    run = await work.dispatch()
    async with app.worker():
        await eventually(lambda: made)
        await run.cancel()
        await reaches(run, "cancelled")
    gc.collect()
    assert made == ["began", "stopped", "undone"]
    assert "destroyed" not in caplog.text


async def test_a_run_that_never_began_is_cancelled_at_once_and_an_ended_one_is_not(app, flush, made, note):
    @app.durable
    async def work() -> None:
        try:
            await note("work")
        finally:
            await note("finally")

    unstarted, done = await work.dispatch(), await work.dispatch()
    await unstarted.cancel()
    assert (await unstarted.status()).status == "cancelled"
    await flush()
    assert made == ["work", "finally"]
    with pytest.raises(InvalidTransition, match="it is completed"):
        await done.cancel()


async def test_leaving_memory_starts_nothing_and_is_no_cancel(app, flush, made, note, caplog):
    @app.durable
    async def guarded() -> None:
        async def branch(name):
            try:
                await current().wait_for_signal(name)
            except asyncio.CancelledError:
                made.append("cancelled")
                raise
            finally:
                await note("finally")

        async with asyncio.timeout(DAY), asyncio.TaskGroup() as group, anyio.create_task_group() as other:
            group.create_task(branch("one"))
            other.start_soon(branch, "other")

    run = await guarded.dispatch()
    await flush()
    gc.collect()
    await flush()
    assert (made, caplog.records) == ([], [])
    assert (await run.status()).status == "waiting_for_signal"


async def test_a_body_that_swallows_everything_never_runs_outside_its_run(app, flush, made, note, caplog):
    @app.durable
    async def stubborn() -> None:
        while True:
            try:
                await current().wait_for_signal("go")
                return
            except BaseException as error:
                if isinstance(error, GeneratorExit):  # from the garbage collector
                    await note("outside")

    run = await stubborn.dispatch()
    await flush()
    gc.collect()
    assert made == []
    line = stubborn.function.__code__.co_firstlineno + 4
    assert f"test_waiting.py, line {line}" in caplog.text and "except Exception" in caplog.text
    await run.signal("go")
    await flush()
    await run.result(timeout=0)


async def test_a_generator_that_the_collector_frees_makes_no_call_outside_the_record(app, made, note):
    async def pages(held):
        try:
            yield
        finally:
            await note("closed")

    @app.job
    async def collects() -> None:
        gc.collect()

    @app.durable
    async def abandons() -> None:
        held = []
        held.append(pages(held))
        await anext(held[0])
        await current().step("before", lambda: None)
        del held
        await collects()
        await current().step("after", lambda: None)

    run = await abandons.dispatch()
    await app.worker().flush()
    await run.result(timeout=0)
    assert len(made) == await app.jobs.count(name="note")


async def test_a_pause_lets_what_is_running_finish_and_holds_the_next_call(app, flush, made, note):
    async def pause_own_run():
        await app.workflows.get(current().workflow_id).pause()

    @app.durable
    async def work() -> None:
        await current().step("pause", pause_own_run)
        await asyncio.gather(note("job"), current().step("step", lambda: made.append("step")))

    run = await work.dispatch()
    await flush()
    status = await run.status()
    assert (status.status, status.budget.transitions, made) == ("paused", 1, [])
    await run.resume()
    await flush()
    await run.result(timeout=0)
    assert sorted(made) == ["job", "step"]


async def test_a_run_can_be_delayed_and_scheduled(app, env, flush, made, note):
    @app.durable
    async def report(text: str) -> None:
        await note(text)

    app.schedule("hourly", report.bind("tick"), every=3600)
    await report.options(delay=60, priority="high").dispatch("delayed")
    for wait, expected in ((0, []), (60, ["delayed"]), (3600, ["delayed", "tick"])):
        await env.advance(wait)
        await flush()
        assert made == expected


@pytest.mark.parametrize("has_step", [False, True])
async def test_a_signal_that_does_not_fit_is_skipped_and_the_wait_goes_on(app, flush, caplog, has_step):
    may_end = asyncio.Event()

    @app.durable
    async def asks() -> int:
        step = current().step("step", may_end.wait) if has_step else asyncio.sleep(0)
        answer, _ = await asyncio.gather(current().wait_for_signal("answer", type=dict[str, int]), step)
        return answer["n"]

    async def rejections():
        return [entry.detail for entry in await run.timeline() if entry.kind == "rejected"]

    run = await asks.dispatch()
    async with app.worker():
        await run.signal("answer", {"n": "one"})
        await eventually(rejections)
        may_end.set()
    await run.signal("answer", {"n": 2})
    await flush()
    assert await run.result(timeout=0) == 2
    [why] = await rejections()
    assert why.startswith("The signal 'answer' doesn't fit its types")
    assert caplog.messages == [f"Run {run.id} has skipped a signal: {why!r}"]
