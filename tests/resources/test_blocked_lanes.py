"""Thousands of blocked groups cost the others nothing, and never let a lower priority go first."""

import random

import pytest

from queuety_async import Rate
from queuety_async.worker.claiming.claimer import Claimer
from queuety_async.worker.claiming.lane_search import LaneSearch
from tests.resources.gates import waits_for
from tests.support.waiting import eventually


@pytest.fixture
def lanes_seen(monkeypatch):
    """How many lanes each claim has looked at."""
    counts, learn = [], LaneSearch.learn

    def counting(self, reply, lanes, *rest):
        counts.append(len(lanes))
        return learn(self, reply, lanes, *rest)

    monkeypatch.setattr(LaneSearch, "learn", counting)
    return counts


def in_groups(gates, name, groups, **options):
    return [gates.job.options(concurrency_group=group, **options).bind(name) for group in groups]


@pytest.mark.parametrize("blocked", [0, 1500])
@pytest.mark.parametrize("ranked_by", ["priority", "queue"])
@pytest.mark.slow_after_first
async def test_no_slot_goes_to_a_low_job_while_an_urgent_one_could_start(
    app, gates, start_worker, ranked_by, blocked
):
    urgent, low = {ranked_by: "urgent"}, {ranked_by: "low"}
    await app.groups.pause("held:*")
    await app.jobs.dispatch_many(
        in_groups(gates, "held", (f"held:{n}" for n in range(blocked)), **urgent)
        + in_groups(gates, "urgent", (f"tenant:{n}" for n in range(1000)), **urgent)
    )
    await gates.dispatch_many("low", 500, **low)
    await start_worker(concurrency=500, queues=["urgent", "low"] if ranked_by == "queue" else None)
    await eventually(lambda: len(gates.started) == 500)
    assert set(gates.started) == {"urgent"}
    gates.open_all()
    await gates.running("low", 500)
    assert set(gates.started[:750]) == {"urgent"}


@pytest.mark.parametrize("held_by", ["pause", "own rate", "shared rate", "budget", "other code"])
@pytest.mark.slow_after_first
async def test_blocked_groups_are_looked_at_once_and_a_new_one_among_them_starts_at_once(
    app, open_app, gates, start_worker, no_polls, lanes_seen, held_by
):
    names = [f"tenant:{n}" for n in range(600)]
    options = {"uses": {"provider": 1}} if held_by == "shared rate" else {}
    calls = in_groups(gates, "held", names * 2, **options)
    if held_by == "pause":
        for digit in range(10):
            await app.groups.pause(f"tenant:{digit}*")
    elif held_by == "budget":
        await app.groups.set_budget("tenant:*", 1)
    elif held_by == "other code":
        foreign = (await open_app()).job(lambda: None, name="foreign")
        calls = [foreign.options(concurrency_group=name).bind() for name in names]
    else:
        await app.groups.set_rate("provider" if options else "tenant:*", Rate(1, per=3600))
    await app.jobs.dispatch_many(calls)
    await start_worker(concurrency=700)
    await gates.start("last", priority="low")

    lanes_seen.clear()
    gates.open("free")
    for job in await gates.dispatch_many("free", 1000, concurrency_group="free"):
        await job.result(10)
    if held_by != "pause":
        await gates.start("new", concurrency_group="tenant:300:new")
        await gates.dispatch("delayed", concurrency_group="tenant:400:new", delay=0.01)
        await gates.running("delayed")
    assert sum(lanes_seen) < 100


@pytest.mark.parametrize("queue", ["default", "other"])
async def test_a_new_job_does_not_wait_until_every_blocked_group_has_been_found(
    app, gates, start_worker, no_polls, monkeypatch, queue
):
    await app.groups.pause("held:*")
    await app.jobs.dispatch_many(in_groups(gates, "held", (f"held:{n}" for n in range(3000))))
    claims, prepare = [], Claimer.prepare

    async def arriving_during_the_search(self, now):
        claims.append("new" in gates.started)
        if len(claims) == 5:
            await gates.dispatch("new", concurrency_group="new", queue=queue)
        return await prepare(self, now)

    monkeypatch.setattr(Claimer, "prepare", arriving_during_the_search)
    await start_worker()
    await gates.running("new")
    assert claims.count(False) <= 8


async def test_a_skipped_group_goes_on_when_another_worker_frees_its_units(
    app, gates, start_worker, no_polls
):
    names = [f"tenant:{n}" for n in range(100)]
    await app.groups.set_budget("tenant:*", 1)
    await app.jobs.dispatch_many(
        gates.job.options(concurrency_group=name, queue="first").bind(name) for name in names
    )
    await start_worker(queues=["first"], concurrency=200)
    await eventually(lambda: len(gates.started) == 100)
    await app.jobs.dispatch_many(in_groups(gates, "second", names, queue="second"))
    await start_worker(queues=["second"])
    await gates.start("last", queue="second", priority="low")
    gates.open("tenant:50")
    await gates.running("second")
    assert gates.started.count("second") == 1


async def test_skipped_groups_go_on_when_they_are_resumed(app, gates, start_worker, no_polls):
    await app.groups.pause("tenant:*")
    await app.jobs.dispatch_many(in_groups(gates, "held", (f"tenant:{n}" for n in range(80))))
    await start_worker()
    await gates.start("last", priority="low")
    await app.groups.resume("tenant:*")
    await gates.running("held", 80)


async def test_polls_find_what_no_hint_announces(app, conn, gates, start_worker):
    await app.groups.pause("tenant:*")
    await app.jobs.dispatch_many(in_groups(gates, "held", (f"tenant:{n}" for n in range(80))))
    await start_worker()
    await gates.start("last", priority="low")
    await conn.execute("DELETE FROM limits")
    await gates.running("held", 80)


async def test_hundreds_of_tenants_take_turns_at_a_provider_without_all_being_looked_at(
    app, gates, start_worker, no_polls, lanes_seen
):
    gates.open_all()
    names = [f"tenant:{n}" for n in range(400)]
    await app.groups.set_budget("provider", 10)
    await app.jobs.dispatch_many(
        gates.job.options(uses={name: 1, "provider": 1}).bind(name) for name in names * 2
    )
    await start_worker()
    await eventually(lambda: len(gates.started) == 800, 12)
    assert set(gates.started[:500]) == set(names)
    assert sum(lanes_seen) < 800 * 12


@pytest.mark.parametrize(("concurrency", "is_slow"), [(10, True), (10, False), (1, False)])
async def test_the_oldest_goes_first_among_hundreds_of_handlers_without_all_being_looked_at(
    app, start_worker, no_polls, lanes_seen, monkeypatch, concurrency, is_slow
):
    if is_slow:
        monkeypatch.setattr("queuety_async.worker.claiming.head_hints.QUICK_SEARCH", -1)
    ran = []

    async def note(n: int):
        ran.append(n)

    handlers = [app.job(note, name=f"handler{n}") for n in range(200)]
    chance = random.Random(1)
    await app.jobs.dispatch_many(chance.choice(handlers).bind(n) for n in range(400))
    await start_worker(concurrency=concurrency)
    await eventually(lambda: len(ran) == 400, 12)
    assert ran == list(range(400))
    assert sum(lanes_seen) < 400 * 3


async def test_a_job_that_a_worker_has_declined_waits_for_another_and_delays_nothing(
    app, conn, gates, start_worker
):
    gates.open_all()
    await start_worker()
    await gates.start("first")
    await app.queues.pause("default")
    job = await gates.dispatch("declined")
    await conn.execute(
        "UPDATE jobs SET declined_by = ARRAY(SELECT id FROM workers), error = $2 WHERE id = $1",
        job.id,
        "it has a new argument",
    )
    await app.queues.resume("default")
    await gates.start("behind it")
    assert str(await waits_for(job, "needs_other_code")) == "it has a new argument"
    assert "declined" not in gates.started
    await start_worker()
    await gates.running("declined")
