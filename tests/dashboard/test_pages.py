import html
import re

import httpx
import pytest

from queuety_async import Abort, Queuety, current
from queuety_async.dashboard import Dashboard
from tests.dashboard.reading import follow, listed, steps, words
from tests.dashboard.scene import MARKUP, SECTIONS, busy


async def test_every_page_of_an_empty_schema_says_so_under_a_strict_policy(mount):
    client = await mount()
    for path in SECTIONS:
        response = await client.get(path)
        assert 'class="empty"' in response.text, path
        assert response.headers["content-security-policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )


async def test_the_pages_say_what_waits_who_holds_the_budget_and_what_a_run_has_spent(app, mount):
    client = await mount()
    async with busy(app) as scene:
        overview = words(await client.get(""))
        assert "Group tenant:acme has 6 of 6 units in use; this job needs 2." in overview
        assert "group tenant:acme units 6 / 6 summarize 6" in overview
        assert "per 10m 25 / 60" in overview
        assert "Why it waits: group tenant:acme" in words(await client.get(f"jobs/{scene.waiting.id}"))
        assert "in export_report raise Abort" in words(await client.get(f"jobs/{scene.buried.id}"))
        run = words(await client.get(f"runs/{scene.run.id}"))
        for part in (
            "Spend 41,000 / 60,000",
            "for each of topics (all) 3 / 5",
            "5 runs below it, 5 unfinished",
        ):
            assert part in run
        assert "jobs 6 / 100" in words(await client.get("workers"))
        assert "0 3 1 1 * Europe/Warsaw" in words(await client.get("schedules"))


async def test_markup_is_escaped_and_every_link_works_under_the_mount(app, mount):
    client = await mount(actions=True)
    async with busy(app, MARKUP) as scene:
        links = set()
        for path in scene.paths:
            response = await client.get(path)
            assert MARKUP in words(response) or path == "workers"
            assert "<img src=x" not in response.text
            links.update(re.findall(r'(?:href|src)="([^"#][^"]*)"', response.text))
        for link in links:
            assert link.startswith("/ops/queue/")
            response = await client.get(f"http://localhost{html.unescape(link)}", follow_redirects=True)
            assert response.status_code == 200, link


async def test_jobs_are_found_by_id_name_queue_group_and_status_a_page_at_a_time(app, mount):
    @app.job
    async def common(): ...

    @app.job(queue="slow", concurrency_group="a&b")
    async def rare(): ...

    one = await rare.options(delay=60).dispatch()
    many = await app.jobs.dispatch_many(common.bind() for _ in range(110))
    client = await mount()
    typed = {"id": f" #{one.id} ", "name": "rare\n", "queue": "slow", "group": "a&b", "status": "Scheduled"}
    for name, value in typed.items():
        assert listed(await client.get("jobs", params={name: value})) == [one.id]
    assert listed(await client.get("jobs?id=9999")) == []

    first = await client.get("jobs?name=common")
    second = await follow(client, first, "next")
    third = await follow(client, second, "next")
    assert listed(first) + listed(second) + listed(third) == [job.id for job in reversed(many)]
    back = await follow(client, third, "prev")
    assert (listed(back), listed(await follow(client, back, "prev"))) == (listed(second), listed(first))

    assert "doesn't match the other filters" in words(await client.get(f"jobs?id={one.id}&name=common"))
    assert listed(await client.get(f"jobs?id={one.id}&name=rare&status=scheduled")) == [one.id]


async def test_a_search_among_very_many_jobs_goes_on_where_it_stopped(app, mount, conn, work, monkeypatch):
    monkeypatch.setattr("queuety_async.dashboard.pages.jobs.WINDOW", 80)
    jobs = await app.jobs.dispatch_many(
        work.options(queue="b" if n % 180 else "a").bind() for n in range(200)
    )
    await conn.execute("SELECT setval('job_ids', nextval('job_ids') + 1000000)")
    await work.dispatch()  # A gap in the ids must not use up the first page's search.
    client = await mount()
    pages = [await client.get("jobs?queue=a")]
    while 'rel="next"' in pages[-1].text:
        assert "Older looks further back" in words(pages[-1])
        pages.append(await follow(client, pages[-1], "next"))
    assert list(map(listed, pages)) == [[jobs[180].id], [], [jobs[0].id]]


async def test_a_huge_value_is_cut_short_and_says_so(app, mount):
    @app.job
    async def take(text: str): ...

    job = await take.dispatch("é" * 500_000)
    run = await app.workflow("w").wait_for_signal("go").dispatch({"text": "é" * 500_000})
    client = await mount()
    for path in (f"jobs/{job.id}", f"runs/{run.id}"):
        response = await client.get(path)
        assert "(cut short)" in words(response)
        assert len(response.text) < 40_000


async def test_a_completed_run_is_drawn_at_its_end(app, mount):
    run = await app.workflow("w").wait_for_signal("go").dispatch({})
    await run.signal("go")
    assert steps(await (await mount()).get(f"runs/{run.id}")) == ["done", "completed current"]


async def test_the_charts_place_each_minute_in_its_column(mount, conn):
    await conn.execute("""
        INSERT INTO handler_minutes
        SELECT date_trunc('minute', now()) - n * interval '1 minute', 'h', n, 2, 1, 1, 3 * (n + 2)
        FROM unnest(ARRAY[10, 200]) AS n""")
    client = await mount()
    for period, columns in (("1h", ["10", "2", "3s"]), ("6h", ["200", "10", "2", "2", "3s", "3s"])):
        assert re.findall(r"UTC: ([^<]*)</title>", (await client.get(f"?period={period}")).text) == columns


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("jobs/7", 404, "There is no job 7"),
        ("runs/7", 404, "There is no run 7"),
        ("elsewhere", 404, "no such page"),
        ("jobs/seven", 400, "id must be a whole number"),
        ("jobs?id=9999999999999999999", 400, "at most"),
        ("jobs?status=lost", 400, "status"),
        ("jobs?name=%00", 400, "name"),
        ("handlers?name=%00", 400, "name"),
        ("workflows?tag=acme", 400, "name=value"),
        ("?period=1y", 400, "period"),
    ],
)
async def test_a_bad_address_gets_a_page_that_names_the_cause(mount, path, status, cause):
    assert cause in words(await (await mount()).get(path), status)


async def test_an_app_that_is_not_open_gives_503():
    transport = httpx.ASGITransport(Dashboard(Queuety(), authorize=lambda _: True))
    async with httpx.AsyncClient(transport=transport) as client:
        assert "not open" in words(await client.get("http://localhost/"), 503)


async def test_a_wrong_filter_keeps_the_form_and_all_that_was_typed(mount):
    response = await (await mount()).get("jobs?name=send&queue=mail&run=abc")
    assert "A run's id must be a whole number, not 'abc'." in words(response, 400)
    assert {"send", "mail", "abc"} <= set(re.findall(r'value="([^"]*)"', response.text))


async def test_a_step_that_timed_out_or_was_undone_is_not_drawn_as_a_success(app, env, mount):
    @app.step
    async def book(state): ...

    @app.step
    async def refund(state): ...

    @app.step
    async def ship(state):
        raise Abort("no stock")

    order = app.workflow("order").then(book, compensate=refund)
    run = await order.wait_for_signal("go", timeout=60, on_timeout="ship").then(ship).dispatch({})
    await app.worker().flush()
    await env.advance(61)
    await app.worker().flush()
    page = await (await mount(actions=True)).get(f"runs/{run.id}")
    assert steps(page) == ["undone", "troubled", "failed current", "ahead"]
    assert "can't be retried" in words(page)
    assert 'method="post"' not in page.text


async def test_children_are_listed_by_what_their_whole_branch_has_spent(app, mount):
    @app.step
    async def spend(state):
        await current().charge(5000)

    @app.step
    async def delegate(state):
        await current().charge(10)
        await app.workflow("grandchild").then(spend).dispatch({})

    @app.step
    async def start(state):
        await app.workflow("child").then(delegate).dispatch({})
        await app.machine("thread").state("idle").on("go", "idle").dispatch({})

    root = await app.workflow("root").then(start).dispatch({})
    await app.worker().flush()
    grandchild, child, _ = await app.workflows.list()
    [machine] = await app.machines.list()
    client = await mount()
    page = await client.get(f"runs/{root.id}")
    assert listed(page)[:3] == [child.id, grandchild.id, machine.id]
    assert f"child #{child.id} completed 1 10 5,010" in words(page)
    assert listed(await client.get(f"runs/{root.id}/children")) == [child.id, machine.id]
    assert listed(await client.get(f"runs/{root.id}/children?sort=unfinished")) == [machine.id, child.id]
    assert f"Root #{root.id}" in words(await client.get(f"runs/{grandchild.id}"))


async def test_streams_and_artifacts_are_shown_and_a_buried_step_leads_to_its_runs_retry(app, mount):
    async def report():
        await current().emit("Half way")
        await current().put_artifact("draft", {"title": "Tides"})
        raise Abort("no")

    @app.job
    async def alone():
        await report()

    @app.step
    async def step(state):
        await report()

    job, run = await alone.dispatch(), await app.workflow("w").then(step).dispatch({})
    await app.worker().flush()
    client = await mount(actions=True)
    for path in (f"jobs/{job.id}", f"runs/{run.id}"):
        assert re.search(r"Stream .*Half way .*Artifacts draft .*Tides", words(await client.get(path)))
    [buried] = await app.jobs.list(workflow_id=run.id)
    assert f'action="/ops/queue/workflows/{run.id}/retry"' in (await client.get(f"jobs/{buried.id}")).text


async def test_a_tenant_that_only_waits_is_found_among_the_budgets(app, mount):
    @app.job(concurrency_group="tenant:{tenant}", cost_units=5)
    async def work(tenant: str): ...

    await app.jobs.dispatch_many(work.bind(name) for name in ("acme", "globex"))
    await app.groups.set_budget("tenant:*", 2)
    await app.worker().flush()
    client = await mount()
    for search, name in (("", "globex"), ("GLOB", "globex"), ("tenant:idle", "idle")):
        assert f"group tenant:{name} units 0 / 2" in words(await client.get(f"budgets?name={search}"))
    assert "acme" not in words(await client.get("waiting?name=globex"))


async def test_a_schedule_does_not_link_to_a_job_that_is_purged(app, env, open_app, mount):
    @app.job
    async def tick(): ...

    app.schedule("hourly", tick.bind(), every=3600)
    await app.worker().flush()
    await env.advance(3601)
    await app.worker().flush()
    client = await mount()
    assert "/jobs/" in (await client.get("schedules")).text
    await app.jobs.purge()
    assert "/jobs/" not in (await client.get("schedules")).text


async def test_a_fan_out_that_settled_with_failures_says_so(app, mount):
    @app.step
    async def fetch(state, item):
        if item < 3:
            raise Abort("no")

    run = (
        await app.workflow("w").for_each("items", fetch, mode="settled").dispatch({"items": list(range(20))})
    )
    await app.worker().flush()
    page = await (await mount()).get(f"runs/{run.id}")
    assert (steps(page), "3 of 20" in words(page)) == (["troubled", "completed current"], True)
