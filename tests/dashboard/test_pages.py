import html
import re

import httpx
import pytest

from queuety_async import Queuety
from queuety_async.dashboard import Dashboard
from tests.dashboard.scene import MARKUP, SECTIONS, busy


def words(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def listed(response):
    return [int(id) for id in re.findall(r'<tr id="(?:job|run)-(\d+)"', response.text)]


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
        for part in ("Spend 41,000 / 60,000", "for each of topics (all) 3 / 5", "review waiting for signal"):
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
            links.update(re.findall(r'(?:href|src)="([^"]*)"', response.text))
        for link in links:
            assert link.startswith("/ops/queue/")
            assert (await client.get(f"http://localhost{html.unescape(link)}")).status_code == 200, link


async def test_jobs_are_found_by_id_name_queue_group_and_status_a_page_at_a_time(app, mount):
    @app.job
    async def common(): ...

    @app.job(queue="slow", concurrency_group="a&b")
    async def rare(): ...

    one = await rare.options(delay=60).dispatch()
    many = await app.jobs.dispatch_many(common.bind() for _ in range(60))
    client = await mount()
    typed = {"id": f" #{one.id} ", "name": "rare\n", "queue": "slow", "group": "a&b", "status": "Scheduled"}
    for name, value in typed.items():
        assert listed(await client.get("jobs", params={name: value})) == [one.id]
    assert listed(await client.get("jobs?id=9999")) == []

    first = await client.get("jobs?name=common")
    [older] = re.findall(r'class="more" href="([^"]*)"', first.text)
    second = await client.get(f"http://localhost{html.unescape(older)}")
    assert listed(first) + listed(second) == [job.id for job in reversed(many)]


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
    page = (await (await mount()).get(f"runs/{run.id}")).text
    assert re.findall(r'<g class="step ([^"]*)"', page) == ["done", "completed current"]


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
