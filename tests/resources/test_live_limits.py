"""Which limit holds, and changing it while workers run."""

import pytest

from queuety_async import BudgetExceeded, InvalidDefinition, Queuety, Rate
from queuety_async.pool import PoolSettings


async def budget_of(gates, group):
    """As the refusal of a job that is too big names it."""
    with pytest.raises(BudgetExceeded) as refused:
        await gates.dispatch("big", concurrency_group=group, cost_units=1000)
    return refused.value.limit


async def test_an_exact_name_wins_over_a_pattern_and_a_longer_pattern_over_a_shorter(gates, open_app):
    await open_app(group_cost_budgets={"t:eu:*": 3, "*": 1, "t:eu:acme": 2, "t:*": 4, "t_%*": 9})
    groups = ["t:eu:acme", "t:eu:acme2", "t:us", "tx", "t_%x"]
    assert [await budget_of(gates, group) for group in groups] == [2, 3, 4, 1, 9]


async def test_each_group_of_a_pattern_has_a_budget_of_its_own(gates, open_app, start_worker):
    await open_app(group_cost_budgets={"tenant:*": 2})
    for group in ("tenant:a", "tenant:b", "unmatched"):
        await gates.dispatch_many(group, 4, concurrency_group=group)
    await start_worker()
    await gates.start("bystander", priority="low")
    assert [gates.started.count(group) for group in ("tenant:a", "tenant:b", "unmatched")] == [2, 2, 4]


async def test_a_set_budget_wins_over_the_declared_one_until_it_is_unset(app, gates, open_app):
    await open_app(group_cost_budgets={"g": 5})
    await app.groups.set_budget("g", 9)
    await open_app(group_cost_budgets={"g": 6})
    await open_app()
    assert await budget_of(gates, "g") == 9
    await app.groups.set_budget("g", None)
    assert await budget_of(gates, "g") == 6


async def test_a_set_rate_wins_over_the_declared_one_until_it_is_unset(app, gates, open_app):
    gates.open_all()
    await open_app(queue_rate_limits={"default": Rate(5, per=600)})
    await app.queues.set_rate("default", Rate(2, per=600))
    await gates.dispatch_many("job", 10)
    assert await app.worker().flush() == 2
    await app.queues.set_rate("default", None)
    assert await app.worker().flush() == 3


async def test_running_workers_follow_a_budget_up_and_down_without_a_poll(app, gates, start_worker, no_polls):
    await app.queues.set_budget("default", 1)
    await app.jobs.dispatch_many(gates.job.bind(name) for name in "abcde")
    await start_worker()
    await gates.running("a")
    await app.queues.set_budget("default", 3)
    await gates.running("c")
    await app.queues.set_budget("default", 2)
    gates.open("a", "b")
    await gates.running("d")
    await gates.start("bystander", queue="other")
    assert "e" not in gates.started


async def test_a_new_budget_counts_the_jobs_that_are_running_already(app, gates, start_worker):
    await start_worker()
    await gates.start("before", cost_units=3)
    await app.queues.set_budget("default", 3)
    job = await gates.dispatch("after")
    await gates.start("bystander", queue="other")
    assert (await job.explain()).used == 3


async def test_the_end_of_a_job_that_began_before_its_budget_is_noticed_without_a_poll(
    app, gates, start_worker, no_polls
):
    await start_worker(max_jobs=1)
    await gates.start("before")
    await app.queues.set_budget("default", 1)
    await start_worker()
    await gates.dispatch("after")
    await gates.start("bystander", queue="other")
    gates.open("before")
    await gates.running("after")


def job(**options):
    Queuety().job(lambda: None, name="job", **options)


@pytest.mark.parametrize(
    ("give", "named"),
    [
        (lambda: Queuety(queue_cost_budgets={"q": 0}), "budget of queue 'q'"),
        (lambda: Queuety(group_cost_budgets={"g": -1}), "budget of group 'g'"),
        (lambda: Queuety(group_cost_budgets={"g": None}), "budget of group 'g'"),
        (lambda: Queuety(group_cost_budgets={"g": 1.5}), "budget of group 'g'"),
        (lambda: Queuety(group_cost_budgets={"g": 2**63}), "budget of group 'g'"),
        (lambda: Queuety(group_cost_budgets=[("g", 1)]), "group_cost_budgets"),
        (lambda: Queuety(group_cost_budgets={"*:eu": 1}), "star only at its end"),
        (lambda: Queuety(queue_rate_limits={"q": 100}), "rate of queue 'q'"),
        (lambda: Queuety(queue_rate_limits={"q": None}), "rate of queue 'q'"),
        (lambda: Rate(0, per=1), "units"),
        (lambda: Rate(1, per=0), "per"),
        (lambda: Rate(1, per="minute"), "per"),
        (lambda: job(cost_units=0), "cost_units"),
        (lambda: job(rate_units=-1), "rate_units"),
        (lambda: job(memory_mb=0), "memory_mb"),
        (lambda: job(concurrency_group="g", concurrency_limit=0), "concurrency_limit"),
        (lambda: Queuety().worker(concurrency=0), "concurrency"),
        (lambda: Queuety().worker(max_jobs=0), "max_jobs"),
        (lambda: Queuety().worker(max_memory_mb=-1), "max_memory_mb"),
        (lambda: Queuety().worker(max_memory_mb=50, memory_headroom_mb=50), "memory_headroom_mb"),
        (lambda: Queuety().worker(system_memory_headroom_mb=-1), "system_memory_headroom_mb"),
        (lambda: Queuety().worker(system_memory_awareness="off"), "system_memory_awareness"),
        (lambda: Queuety().worker(time_headroom=-1), "time_headroom"),
        (lambda: Queuety().worker(lease=0.01), "lease"),
        (lambda: Queuety().worker(queues=[]), "queues"),
        (lambda: Queuety().worker(queues=5), "queues"),
        (lambda: Queuety().worker(max_memory=900), "max_memory"),
        (lambda: PoolSettings(workers=0), "workers"),
        (lambda: PoolSettings(workers=2, max_workers=3), "either workers"),
        (lambda: PoolSettings(min_workers=3, max_workers=2), "min_workers"),
        (lambda: PoolSettings(min_workers=3), "max_workers"),
        (lambda: PoolSettings(max_workers=3, idle_grace=-1), "idle_grace"),
    ],
)
def test_a_bad_setting_is_refused_by_name(give, named):
    with pytest.raises(InvalidDefinition, match=named):
        give()


async def test_a_bad_live_setting_is_refused_by_name(app, gates):
    with pytest.raises(InvalidDefinition, match="budget of group 'g'"):
        await app.groups.set_budget("g", 0)
    with pytest.raises(InvalidDefinition, match="rate of queue 'q'"):
        await app.queues.set_rate("q", 10)
    with pytest.raises(InvalidDefinition, match="concurrency_group"):
        await gates.dispatch("job", concurrency_limit=2)
    with pytest.raises(InvalidDefinition, match="time_budget"):
        await app.worker().once(time_budget=0)
