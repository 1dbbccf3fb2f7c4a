"""Entry actions, and the events that are sent while they run."""

import asyncio

import pytest

from queuety_async import Abort, BudgetExceeded, Event, current
from tests.support.waiting import reaches


def chat_of(app, answer, **options):
    return (
        app.machine("chat")
        .state("idle").on("message", "answering").on("bye", "done")
        .state("answering").action(answer, **options).on("answered", "idle")
        .state("done", terminal="completed")
    )  # fmt: skip


@pytest.fixture
def answer(app):
    @app.step
    async def answer(state, event):
        return {"replies": [*state.get("replies", []), event.payload["text"].upper()], "_event": "answered"}

    return answer


async def rejections(machine):
    return [entry.detail for entry in await machine.timeline() if entry.kind == "rejected"]


async def test_an_action_gets_the_event_and_its_output_is_merged_and_fires_the_next(app, answer):
    machine = await chat_of(app, answer).dispatch()
    await machine.send("message", {"text": "hi"})
    assert (await machine.status()).status == "running"
    await app.worker().flush()

    status = await machine.status()
    assert (status.status, status.current_state) == ("waiting_event", "idle")
    assert status.state == await machine.state_at(2) == {"text": "hi", "replies": ["HI"]}
    assert (status.budget.transitions, status.budget.cost_units) == (2, 1)


async def test_an_action_that_fires_nothing_waits_and_its_timer_starts_then(app, env):
    seen = []

    @app.step(timeout=1000)
    async def note(state, event):
        seen.append(event)
        await env.advance(200)

    machine = (
        await app.machine("m").state("a").action(note).after(100, "b").state("b").action(note).dispatch()
    )
    await app.worker().flush()
    status = await machine.status()
    assert (status.status, status.current_state) == ("waiting_event", "a")

    await env.advance(101)
    await app.worker().flush()
    assert seen == [Event("start"), Event("timeout")]


async def test_an_action_out_of_attempts_goes_to_on_error_with_the_cause(app):
    seen = []

    @app.step
    async def call(state, event):
        seen.append(current().attempt)
        raise ConnectionError("no route\x00")

    @app.step
    async def report(state, event):
        seen.append(event)
        return {"_event": "reported"}

    machine = await (
        app.machine("m")
        .state("calling").action(call, on_error="reporting", max_attempts=2, backoff=[0])
        .state("reporting").action(report).on("reported", "done")
        .state("done", terminal="completed")
    ).dispatch()  # fmt: skip
    async with app.worker():
        assert await machine.result(timeout=20) == {}

    assert seen == [1, 2, Event("error", {"error": "ConnectionError: no route\\x00"})]


@pytest.mark.parametrize(
    ("output", "named"),
    [
        (None, "it broke"),
        ({"_event": "typo"}, "'typo'"),
        ({"_event": 5}, "5"),
        ({"_next_step": "idle"}, "_next_step"),
    ],
)
async def test_with_no_on_error_a_failed_action_fails_the_machine(app, output, named):
    @app.step
    async def answer(state, event):
        if output is None:
            raise Abort("it broke")
        return output

    machine = await chat_of(app, answer).dispatch()
    await machine.send("message")
    await app.worker().flush()

    status = await machine.status()
    assert (status.status, status.current_state) == ("failed", "answering")
    assert named in status.error


async def test_events_sent_during_an_action_are_taken_in_order(app, answer):
    machine = await chat_of(app, answer).dispatch()
    texts = [f"text {number}\x00" for number in range(20)]
    for text in texts:
        await machine.send("message", {"text": text})
    await machine.send("bye")
    assert (await machine.status()).state == {"text": texts[0]}
    await app.worker().flush()

    assert (await machine.result(timeout=0))["replies"] == [text.upper() for text in texts]


async def test_no_event_is_lost_between_busy_senders_and_workers(app, answer):
    machine = await chat_of(app, answer).dispatch()

    async def talk(name):
        for number in range(10):
            await machine.send("message", {"text": f"{name}{number}"})

    async with app.worker(), app.worker():
        await asyncio.gather(*map(talk, "ABC"))
        await machine.send("bye")
        replies = (await machine.result(timeout=20))["replies"]

    assert sorted(replies, key=lambda reply: reply[0]) == [f"{name}{n}" for name in "ABC" for n in range(10)]


async def test_a_long_backlog_of_kept_events_is_worked_off(app):
    nothing = app.step(lambda state, event: None, name="nothing")
    flow = app.machine("m").state("busy").action(nothing).on("tick", "counting")
    machine = await flow.state("counting").on("tick", "counting").dispatch()
    for number in range(130):
        await machine.send("tick", {"n": number})
    await app.worker().flush()

    status = await machine.status()
    assert (status.status, status.state, status.budget.transitions) == ("waiting_event", {"n": 129}, 130)


async def test_a_kept_event_that_is_invalid_in_its_turn_is_told_in_the_timeline(app, answer):
    machine = await chat_of(app, answer).dispatch()
    await machine.send("message", {"text": "hi"})
    for event in ("typo", "bye", "message"):
        await machine.send(event, {event: True})
    await app.worker().flush()

    typo, late = await rejections(machine)
    assert await machine.result(timeout=0) == {"text": "hi", "replies": ["HI"], "bye": True}
    assert "'typo'" in typo
    assert "'message' came too late" in late


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_a_kept_event_that_an_early_end_overtakes_is_told_in_the_timeline(app, answer, ending):
    machine = await chat_of(app, answer, max_attempts=1).dispatch()
    await machine.send("message")
    await machine.send("bye")
    await (machine.cancel() if ending == "cancelled" else app.worker().flush())

    assert (await machine.status()).status == ending
    assert await rejections(machine) == ["The event 'bye' came too late: the machine has ended."]


async def test_a_guard_that_fails_on_a_kept_event_rejects_only_that_event(app):
    nothing = app.step(lambda state, event: None, name="nothing")
    is_ok = app.guard(lambda state, event: event.payload["ok"], name="is_ok")
    flow = app.machine("m").state("a").action(nothing).on("go", "b", guard=is_ok)
    machine = await flow.state("b", terminal="completed").dispatch({"large": "x" * 100_000})
    await machine.send("go")
    await machine.send("go", {"ok": True})
    await app.worker().flush()

    assert (await machine.status()).status == "completed"
    assert await rejections(machine) == [
        "A guard of 'a' failed: KeyError: 'ok' (the guard 'is_ok', for the event 'go')"
    ]


async def test_an_action_that_the_machine_cannot_afford_never_starts(app, answer):
    flow = chat_of(app, answer, cost_units=2).max_cost_units(3)
    told, kept = await flow.dispatch(), await flow.dispatch()
    for machine in (told, kept, kept):
        await machine.send("message", {"text": "hi"})
    assert await app.worker().flush() == 2

    with pytest.raises(BudgetExceeded, match="max_cost_units is 3, but 4"):
        await told.send("message", {"text": "again"})
    assert (await told.status()).status == "waiting_event"
    assert "max_cost_units is 3, but 4" in (await kept.status()).error


async def test_on_error_is_no_way_round_a_limit(app):
    @app.step
    async def spend(state, event):
        await current().charge(2)

    machine = await app.machine("m").max_spend(1).state("a").action(spend, on_error="a").dispatch()

    assert await app.worker().flush() == 1
    assert "max_spend" in (await machine.status()).error


async def test_max_transitions_stops_actions_that_fire_each_other_for_ever(app):
    again = app.step(lambda state, event: {"_event": "again"}, name="again")
    machine = await app.machine("m").max_transitions(5).state("a").action(again).on("again", "a").dispatch()
    await app.worker().flush()

    status = await machine.status()
    assert (status.status, status.budget.transitions) == ("failed", 5)


async def test_cancel_stops_a_running_action(app):
    started = asyncio.Event()

    @app.step
    async def endless(state, event):
        started.set()
        await asyncio.Event().wait()

    machine = await app.machine("m").state("a").action(endless).dispatch()
    async with app.worker():
        await started.wait()
        await machine.cancel()
        [job] = await app.jobs.list(workflow_id=machine.id)
        await reaches(app.jobs.get(job.id), "cancelled")


async def test_actions_share_a_providers_budget_with_ordinary_jobs(app):
    await app.groups.set_budget("provider:acme", 6)
    active, peaks = [], []

    async def call_provider(units):
        active.append(units)
        peaks.append(sum(active))
        await asyncio.sleep(0.02)
        active.remove(units)

    @app.job(concurrency_group="provider:acme", cost_units=2)
    async def summarize():
        await call_provider(2)

    @app.step(cost_units=1)
    async def answer(state, event):
        await call_provider(3)
        return {"_event": "answered"}

    chat = chat_of(app, answer, concurrency_group="provider:{vendor}", cost_units=3)
    machines = await app.machines.dispatch_many(chat.bind({"vendor": "acme"}) for _ in range(6))
    for machine in machines:
        await machine.send("message")
        await machine.send("bye")
    jobs = await app.jobs.dispatch_many(summarize.bind() for _ in range(6))
    async with app.worker(), app.worker():
        await asyncio.gather(*(handle.result(timeout=20) for handle in (*machines, *jobs)))

    assert len(peaks) == 12
    assert 3 < max(peaks) <= 6
