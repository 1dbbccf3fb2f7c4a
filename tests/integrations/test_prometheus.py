import asyncio

import httpx
import pytest
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from queuety_async import Queuety, RetryLater
from queuety_async.integrations.prometheus import Metrics
from tests.dashboard.scene import permits
from tests.support.waiting import reaches


@pytest.fixture
def queuety_app():
    return Queuety(group_cost_budgets={"tenant:*": 4, "tenant:vip": 8, "openai": 12})


@pytest.fixture
def metrics(app):
    return Metrics(app, CollectorRegistry())


async def scrape(metrics):
    """Each series as `(name, *label values)`, the labels in the order of their names."""
    api = FastAPI()
    api.add_route("/metrics", metrics)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://test") as client:
        text = (await client.get("/metrics")).raise_for_status().text
    return {
        (sample.name.removeprefix("queuety_"), *dict(sorted(sample.labels.items())).values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_attempts_are_counted_by_handler_and_outcome(app, metrics):
    @app.job(max_attempts=1)
    async def job(how: str):
        if how != "well":
            raise RetryLater(60) if how == "later" else KeyError

    await app.jobs.dispatch_many(map(job.bind, ["well", "well", "later", "badly"]))
    await app.worker().flush()

    series = await scrape(metrics)
    counts = {key[2]: value for key, value in series.items() if key[:2] == ("attempt_seconds_count", "job")}
    assert counts == {"returned": 2, "retry_later": 1, "failed": 1}
    assert series["jobs_buried", "default"] == series["jobs_scheduled", "default"] == 1


async def test_gauges_show_the_backlog_and_who_holds_it_up(app, env, metrics):
    release = asyncio.Event()

    @app.job(concurrency_group="tenant:{tenant}", cost_units=4)
    async def job(tenant: str):
        await release.wait()

    jobs = await app.jobs.dispatch_many(map(job.bind, ["a", "b", "vip", "a"]))
    await app.groups.pause("openai")
    await env.advance(100)
    async with app.worker(concurrency=7):
        for running in jobs[:3]:
            await reaches(running, "processing")
        series = await scrape(metrics)
        release.set()

    assert (series["jobs_processing", "default"], series["jobs_pending", "default"]) == (3, 1)
    assert 100 <= series["oldest_pending_seconds", "default"] < 200
    assert series["jobs_waiting", "default", "group_budget"] == 1
    assert series["scope_active_units", "group", "tenant:*"] == 8
    assert series["scopes_full", "group", "tenant:*"] == 2
    assert series["scope_fullness_ratio", "group", "tenant:vip"] == 0.5
    assert series["scopes_paused", "group", "openai"] == 1
    assert (series["workers", "working"], series["worker_slots", "working"]) == (1, 7)


async def test_no_worker_is_a_zero_and_not_a_missing_series(metrics):
    assert (await scrape(metrics))["workers", "working"] == 0


@pytest.mark.parametrize("tenants", [200, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_tenants_under_a_pattern_add_no_series(app, metrics, tenants):
    @app.job(concurrency_group="tenant:{tenant}")
    async def job(tenant: int): ...

    async def serve(tenants):
        await app.jobs.dispatch_many(map(job.bind, tenants))
        await app.worker().flush()
        await app.jobs.dispatch_many(map(job.bind, tenants))
        for tenant in tenants:
            await app.groups.set_budget(f"tenant:{tenant}", 5)
        return await scrape(metrics)

    with_two = await serve(range(2))
    with_all = await serve(range(tenants))

    assert with_all["database_up",] == 1
    assert with_all["attempt_seconds_count", "job", "returned"] == tenants + 4
    assert {key for key in with_all.keys() - with_two.keys() if key[0] != "jobs_waiting"} == set()
    assert len(with_all) <= len(with_two) + 1 < 80


async def test_ever_new_queues_and_groups_stop_adding_series(app, metrics):
    @app.job
    async def job(): ...

    seen = []
    for batch in range(2):
        names = [f'"{batch}\n{number}' for number in range(60)]
        await app.jobs.dispatch_many(job.options(queue=name).bind() for name in names)
        for name in names:
            await app.groups.pause(name)
        seen.append(await scrape(metrics))

    assert seen[1].keys() == seen[0].keys()
    assert sum(value for key, value in seen[1].items() if key[0] == "jobs_pending") == 120
    assert sum(value for key, value in seen[1].items() if key[0] == "scopes_paused") == 120
    assert ("scopes_paused", "group", "openai") in seen[1]


async def test_without_the_database_a_scrape_says_so_and_has_no_stale_gauge(env):
    other = Queuety(env.dsn, schema=env.schema)
    metrics = Metrics(other, CollectorRegistry())
    async with other:
        assert (await scrape(metrics))["database_up",] == 1

    assert await scrape(metrics) == {("database_up",): 0}


async def test_a_registry_that_is_served_elsewhere_has_the_last_refresh(app):
    registry = CollectorRegistry()
    await Metrics(app, registry).refresh()

    assert registry.get_sample_value("queuety_database_up") == 1


async def test_permits_have_gauges_of_their_own_and_are_no_jobs_queues_or_workers(app, metrics):
    async with permits([app] * 3, held=2, uses={"openai": 6}):
        series = await scrape(metrics)
    assert (series["permits_held",], series["permits_waiting", "group_budget"]) == (2, 1)
    assert series["scope_active_units", "group", "openai"] == 12
    assert series["workers", "working"] == series["jobs_lost",] == series["keys_blocked",] == 0
    assert not [key for key in series if "(permit" in str(key) or key[0] == "jobs_waiting"]
