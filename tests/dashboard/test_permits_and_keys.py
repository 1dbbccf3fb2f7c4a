"""Permits, ordered keys, debounced jobs, batches and schedules, on the pages."""

import asyncio
import re

import pytest

from queuety_async import Abort, Debounce, Rate, current
from queuety_async.monitoring import Monitor
from tests.dashboard.reading import listed, words
from tests.dashboard.scene import SECTIONS, permits
from tests.support.waiting import eventually, reaches


async def test_permits_are_shown_as_permits_and_never_as_jobs_queues_or_workers(app, open_app, mount):
    await app.groups.set_budget("model", 2)
    client, monitor = await mount(), Monitor(app)
    terms = {"uses": {"model": 1}, "spend": 70, "labels": {"size": "large"}}
    with app.acting_for("acme"):
        async with permits([app, await open_app()] * 3, held=2, **terms):
            pages = {path: words(await client.get(path)) for path in SECTIONS}
            [waiting] = await monitor.waiting()
            assert (waiting.is_permit, waiting.jobs.value, waiting.scope) == (True, 4, "group:model")
            assert await monitor.queues() == await monitor.workers() == await app.jobs.list() == []
            assert [each.name for each in await monitor.budgets()] == ["model"]
            assert await app.jobs.cancel_all() == 0
            assert (await client.get(f"jobs/{waiting.job_id}", follow_redirects=True)).url.path.endswith(
                "/ops/queue/permits"
            )
            assert "0 held, 0 waiting" in words(await client.get("permits?name=other"))
    assert not [path for path, page in pages.items() if "(permit" in page]
    assert re.search(r"Running 0 0 units, 2 permits .* 4 Permits model", pages[""])
    assert "2 / 2 permits 2" in pages["budgets"]
    assert re.search("Group model has 2 of 2 units in use.*; this permit needs 1", pages["waiting"])
    assert "2 held, 4 waiting" in pages["permits"]
    assert re.search(r"model 1 held acme .* 70 size=large", pages["permits"])
    assert "No job has been dispatched" in pages["jobs"]


async def test_the_permits_of_a_dead_process_are_called_lost_and_are_no_lost_jobs(app, conn, mount):
    await app.groups.set_budget("model", 1)
    client, monitor = await mount(), Monitor(app)
    async with permits([app] * 2, held=1, uses={"model": 1}):
        await conn.execute("UPDATE workers SET lease_until = '2000-01-01'")
        assert [each.status for each in (await monitor.permits()).oldest] == ["lost", "lost"]
        assert await monitor.lost_jobs() == {}
        assert "permits 1 process lost" in words(await client.get("budgets"))
        assert "The process that asked for it has died" in words(await client.get("waiting"))


async def test_the_row_of_a_rate_sets_that_rate_and_no_budget(app, mount, post):
    await app.groups.set_rate("tokens", Rate(500, per=60))
    page = (await (await mount(actions=True)).get("budgets")).text
    row = page[page.index('id="budget-group-tokens"') : page.index('id="set-budget"')]
    assert re.findall(r'action="[^"]*/budgets/([^"]*)"', row) == ["set-rate", "pause", "unset-rate"]
    form = {"kind": "group", "name": "tokens", "seen": "500 per 1m"}
    assert "a rate of 900 per 1m" in await post("budgets/set-rate", **form, rates="900/m")
    assert "changed to 900 per 1m" in await post("budgets/set-rate", 409, **form, rates="700/m")


async def test_rates_are_set_together_and_dropping_a_window_is_no_plain_success(app, post):
    await app.groups.set_budget("*", 9)
    target = {"kind": "group", "name": "model"}
    answer = await post("budgets/set-rate", **target, rates="500/m AND 10000 per day")
    assert "a rate of 500 per 1m and 10000 per 1d" in answer
    assert "It had 500 per 1m and 10000 per 1d" in await post("budgets/set-rate", 202, **target, rates="9/s")
    assert "such as 100/s" in await post("budgets/set-rate", 400, **target, rates="1,000/h")
    await app.groups.set_rate("model", Rate(7, per=1))
    assert "changed to 7 per 1s" in await post("budgets/unset-rate", 409, **target, seen="9 per 1s")
    await post("budgets/unset-rate", **target, seen="7 per 1s")
    assert (await Monitor(app).budget("group", "model")).rate is None


@pytest.mark.parametrize(("verb", "applied_then"), [("retry", [0, 1, 2]), ("cancel", [1, 2])])
async def test_a_key_that_a_buried_job_holds_is_shown_and_freed(app, mount, post, verb, applied_then):
    applied, is_broken = [], True

    @app.job(ordered_by="customer:{customer}")
    async def apply(customer: str, event: int):
        if is_broken:
            raise Abort("The receiver is gone.")
        applied.append(event)

    jobs = [await apply.dispatch("acme", event) for event in range(3)]
    for event in range(2):
        await apply.options(delay=3600).dispatch("globex", event)
    await app.worker().flush()
    client = await mount(actions=True)
    row = rf"customer:acme apply #{jobs[0].id} Abort: The receiver is gone. 2 .* Retry Cancel"
    for path in ("", "waiting", "waiting?name=ACME"):
        assert re.search(row, words(await client.get(path))), path
    assert re.search(r"2 apply default key customer:acme Job \d+ holds", words(await client.get("waiting")))
    assert "Blocked keys" not in words(await client.get("waiting?name=globex"))
    assert listed(await client.get("jobs?key=customer:acme")) == [job.id for job in reversed(jobs)]
    assert "It holds the key customer:acme" in words(await client.get(f"jobs/{jobs[0].id}"))

    is_broken = False
    buried_at = (await jobs[0].status()).finished_at.isoformat()
    await post(f"jobs/{jobs[0].id}/{verb}", seen=buried_at)
    if verb == "retry":
        assert "retried meanwhile" in await post(f"jobs/{jobs[0].id}/cancel", 409, seen=buried_at)
    await app.worker().flush()
    assert applied == applied_then
    assert await Monitor(app).blocked_keys() == []


async def test_debounced_jobs_are_not_counted_with_delayed_ones(app, work):
    await work.options(debounce=Debounce(60)).dispatch("a")
    await work.options(delay=60).dispatch("b")
    monitor = Monitor(app)
    assert sorted(each.reason for each in await monitor.waiting()) == ["debounce", "scheduled"]
    assert [(each.scheduled.value, each.pending.value) for each in await monitor.queues()] == [(2, 0)]


async def test_a_batch_takes_one_slot_and_its_units_once(app, mount):
    release = asyncio.Event()

    @app.batch(size=3, wait=3600, uses={"model": 2})
    async def embed(texts: list[str]) -> None:
        await release.wait()

    await app.groups.set_budget("model", 5)
    client = await mount()
    first, *_ = await app.jobs.dispatch_many(map(embed.bind, "abcd"))
    async with app.worker(concurrency=2):
        try:
            await reaches(first, "processing")
            for path, part in {
                "budgets": "2 / 5 embed 2",
                "workers": "jobs 1 / 2",
                "waiting": "Its batch has 1 of 3 items",
                "handlers": "embed batches of 3",
                f"jobs/{first.id}": "In a batch of 3",
            }.items():
                assert part in words(await client.get(path)), path
        finally:
            release.set()


async def test_a_schedule_is_found_paused_resumed_and_removed(app, mount, post, work):
    for tenant in ("acme", "globex"):
        await app.schedules.set(f"digest:{tenant}", work.bind(tenant), every=3600)
    client = await mount(actions=True)
    assert await post("schedules/pause", name="digest:acme") == "Paused the schedule 'digest:acme'."
    assert "paused already" in await post("schedules/pause", name="digest:acme")
    page = words(await client.get("schedules?name=ACME"))
    assert re.search("digest:acme set live .* paused Resume Remove", page)
    assert "globex" not in page
    assert "Its next tick is at" in await post("schedules/resume", name="digest:acme")
    await post("schedules/remove", name="digest:globex")
    await post("schedules/remove", 404, name="digest:globex")
    assert [(each.name, each.is_paused) for each in await app.schedules.list()] == [("digest:acme", False)]


async def test_an_ended_run_can_cancel_the_plain_jobs_that_it_left(app, mount, post, work):
    @app.step
    async def start(state):
        await current().emit("Starting")
        await app.jobs.dispatch_many(work.options(delay=3600).bind() for _ in range(2))

    run = await app.workflow("w").then(start).dispatch({})
    await app.worker().flush()
    assert "Cancel the 2 jobs below" in words(await (await mount(actions=True)).get(f"runs/{run.id}"))
    assert "the 2 jobs below it" in await post(f"workflows/{run.id}/cancel", descendants="yes")

    async def are_cancelled():
        return await app.jobs.count(status="cancelled") == 2

    async with app.worker():
        await eventually(are_cancelled)


async def test_a_parent_leads_to_the_child_whose_limit_failed_it_and_both_are_rescued(app, mount, post):
    paid = []

    @app.step
    async def spend(state):
        await current().charge(50)
        paid.append(current().workflow_id)

    child = app.workflow("child").max_spend(70).then(spend).then(spend)
    parent = await app.workflow("parent").run_workflow(child, "result").dispatch({})
    await app.worker().flush()
    [child_id] = listed(await (await mount()).get(f"runs/{parent.id}/children"))
    await post(f"workflows/{child_id}/retry", name="max_spend", value="100")
    await app.worker().flush()
    await post(f"workflows/{parent.id}/retry")
    await app.worker().flush()
    assert (await parent.status()).status == "completed"
    assert paid == [child_id, child_id]
