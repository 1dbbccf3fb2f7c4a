import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from itertools import pairwise
from uuid import uuid4

import asyncpg
import httpx
import pytest
import pytest_asyncio
from playwright.async_api import expect

from queuety_async import Queuety
from tests.dashboard.browser import chromium, double_click
from tests.examples.programs import ROOT, new_database
from tests.support.waiting import eventually

# The example needs a newer FastAPI than the oldest Starlette that the dashboard allows can run.
pytest.importorskip("fastapi", minversion="0.135")
pytestmark = pytest.mark.asyncio(loop_scope="module")

STAFF = ("staff", "sesame")


class Shop:
    """The example under uvicorn, in a process of its own."""

    def __init__(self, dsn, client, db):
        self.dsn, self.client, self.db = dsn, client, db

    def start(self, **options):
        """Requests wait in the socket's backlog until it serves, and fail if it dies."""
        with socket.create_server(("127.0.0.1", 0)) as listening:
            self.client.base_url = f"http://127.0.0.1:{listening.getsockname()[1]}"
            fd = listening.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", "examples.web_app.main:api", "--fd", str(fd)],
                cwd=ROOT,
                env=os.environ | {"QUEUETY_DSN": self.dsn, "STAFF_PASSWORD": STAFF[1]},
                pass_fds=[fd],
                **options,
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def order(self, tenant, quantity=1, product="teapot", key=None):
        return await self.client.post(
            f"/tenants/{tenant}/orders",
            json={"product": product, "quantity": quantity},
            headers={"Idempotency-Key": key or str(uuid4())},
        )

    async def placed(self, tenant, quantity=1):
        response = (await self.order(tenant, quantity)).raise_for_status()
        return f"/tenants/{tenant}/orders/{response.json()['id']}"

    async def decide(self, url, approved=True, auth=STAFF):
        return await self.client.post(f"{url}/approval", json={"approved": approved}, auth=auth)

    async def events(self, url, until=None, **headers):
        """`(id, data)` of each server-sent event, to the end or to the one whose data is `until`."""
        events, fields = [], {}
        async with self.client.stream("GET", f"{url}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            async for line in response.aiter_lines():
                name, _, value = line.partition(": ")
                fields[name] = value
                if not line and "data" in fields:
                    events.append((fields.get("id"), json.loads(fields["data"])))
                    fields = {}
                    if events[-1][1] == until:
                        break
        return events

    async def counts(self, tenant):
        """The tenant's orders and runs."""
        row = await self.db.fetchrow(
            """SELECT (SELECT count(*) FROM orders WHERE tenant = $1) AS orders,
                (SELECT count(*) FROM queuety.workflow_status WHERE tags ->> 'tenant' = $1) AS runs""",
            tenant,
        )
        return tuple(row)

    async def stock(self):
        return await self.db.fetchval("SELECT stock FROM products WHERE name = 'teapot'")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shop(queuety_dsn):
    async with new_database(queuety_dsn) as dsn, httpx.AsyncClient(timeout=60) as client:
        shop = Shop(dsn, client, await asyncpg.connect(dsn))
        shop.start()
        try:
            assert "Tea shop" in (await client.get("/")).text
            yield shop
        finally:
            shop.kill()
            await shop.db.close()


async def test_an_order_streams_its_progress_and_ships_once_approved(shop):
    url = await shop.placed("happy", 2)

    events = await shop.events(url, until="Waiting for approval")
    assert [data for _, data in events[:-1]] == ["Packed teapot 1 of 2", "Packed teapot 2 of 2"]
    assert (await shop.client.get(url)).json()["status"] == "placed"

    resumed = asyncio.create_task(shop.events(url, **{"Last-Event-ID": events[1][0]}))
    assert (await shop.decide(url)).status_code == 204
    assert await resumed == [events[2], (None, "shipped")]
    assert (await shop.decide(url)).status_code == 409


async def test_an_order_and_its_run_commit_together_or_not_at_all(shop):
    assert (await shop.order("atomic", 3, "samovar", key="cart")).status_code == 409
    assert await shop.counts("atomic") == (0, 0)

    assert (await shop.order("atomic", 2, "samovar", key="cart")).status_code == 201
    assert await shop.counts("atomic") == (1, 1)


async def test_repeated_requests_find_the_same_run_even_at_once(shop):
    stock = await shop.stock()

    responses = await asyncio.gather(*(shop.order("repeat", key="cart") for _ in range(20)))

    assert sorted(response.status_code for response in responses) == [200] * 19 + [201]
    assert len({response.text for response in responses}) == 1
    assert (await shop.counts("repeat"), await shop.stock()) == ((1, 1), stock - 1)
    assert (await shop.order("another", key="cart")).status_code == 201


async def test_a_rejected_order_goes_back_in_stock(shop):
    stock = await shop.stock()
    url = await shop.placed("rejected", 2)
    await shop.decide(url, approved=False)

    assert (await shop.events(url))[-1] == (None, "cancelled")
    assert await shop.stock() == stock


async def test_a_tenant_keeps_to_its_budget_and_holds_up_no_other(shop):
    async with Queuety(shop.dsn) as operator:
        await operator.groups.pause("tenant:busy")
        urls = [await shop.placed("busy", 3) for _ in range(3)]
        await shop.events(await shop.placed("quiet"), until="Waiting for approval")
        await operator.groups.resume("tenant:busy")
    for url in urls:
        await shop.decide(url)
        await shop.events(url)

    packings = await shop.db.fetch(
        "SELECT * FROM queuety.job_status WHERE concurrency_group = 'tenant:busy' ORDER BY started_at"
    )
    assert len(packings) == 3
    assert all(first["finished_at"] <= second["started_at"] for first, second in pairwise(packings))


async def test_only_staff_approve_and_see_the_dashboard(shop):
    url = await shop.placed("guarded")

    for auth in (None, ("staff", "wrong")):
        assert (await shop.decide(url, auth=auth)).status_code == 401
        refused = await shop.client.get("/queuety/", auth=auth)
        assert (refused.status_code, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert "tenant:" in (await shop.client.get("/queuety/", auth=STAFF)).raise_for_status().text


async def test_another_tenants_order_and_an_oversized_one_are_refused(shop):
    url = (await shop.placed("owner")).replace("owner", "other")

    assert (await shop.client.get(f"{url}/events")).status_code == 404
    assert (await shop.decide(url)).status_code == 404
    assert (await shop.order("owner", 6)).status_code == 422


@pytest.mark.slow
async def test_a_waiting_order_outlives_its_server(shop):
    url = await shop.placed("patient")
    seen = await shop.events(url, until="Waiting for approval")
    async with Queuety(shop.dsn) as operator:
        await eventually(
            lambda: operator.workflows.list(tags={"tenant": "patient"}, status="waiting_for_signal")
        )
    shop.kill()
    shop.start()

    await shop.decide(url)
    assert await shop.events(url, **{"Last-Event-ID": seen[-1][0]}) == [(None, "shipped")]


async def test_only_the_first_decision_counts_even_during_packing(shop):
    url = await shop.placed("decided", 5)
    assert [(await shop.decide(url, approved)).status_code for approved in (True, True, False)] == [
        204,
        204,
        409,
    ]
    assert (await shop.events(url))[-1] == (None, "shipped")


async def test_a_key_that_was_used_for_another_cart_is_refused(shop):
    assert [(await shop.order("reuse", quantity, key="k")).status_code for quantity in (1, 2)] == [201, 422]


@pytest.mark.slow
async def test_ctrl_c_ends_the_server_quietly_while_an_order_is_followed(shop):
    shop.kill()
    shop.start(stderr=subprocess.PIPE, text=True)
    try:
        async with shop.client.stream("GET", f"{await shop.placed('followed')}/events") as response:
            lines = response.aiter_lines()
            await anext(lines)
            shop.process.send_signal(signal.SIGINT)
            async for _ in lines:
                pass
        _, log = await asyncio.to_thread(shop.process.communicate, timeout=30)
        assert ("Traceback" in log, "shutdown complete" in log) == (False, True)
    finally:
        shop.kill()
        shop.start()


@asynccontextmanager
async def shop_page(shop):
    await shop.db.execute("DELETE FROM orders; UPDATE products SET stock = 100")
    async with chromium() as browser:
        page = await browser.new_page(http_credentials={"username": STAFF[0], "password": STAFF[1]})
        await page.goto(str(shop.client.base_url))
        yield page


@pytest.mark.slow
async def test_a_double_click_places_one_order_which_outlasts_a_reload_and_ships(shop):
    async with shop_page(shop) as page:
        await double_click(page.get_by_role("button", name="Order"))
        await page.get_by_text("Waiting for approval").wait_for()
        await page.reload()
        await expect(page.locator("#stock")).to_contain_text("97 ")
        await expect(page.locator("li")).to_have_text(
            [*(f"Packed teapot {n} of 3" for n in (1, 2, 3)), "Waiting for approval"]
        )
        await page.get_by_role("button", name="Approve").click()
        await page.get_by_text("The order is shipped").wait_for()


@pytest.mark.slow
async def test_with_more_than_six_orders_open_the_site_still_answers(shop):
    async with shop_page(shop) as page:
        for count in range(1, 8):
            await page.get_by_role("button", name="Order").click()
            await expect(page.get_by_text("Waiting for approval")).to_have_count(count)
        await page.get_by_role("button", name="Reject").last.click()
        await page.get_by_text("The order is cancelled").wait_for()
        assert await page.locator("li").count() == 7 * 4


@pytest.mark.slow
async def test_a_lost_answer_is_reported_and_is_not_given_to_the_next_order(shop):
    async def lose_answer(route):
        if route.request.method != "POST":
            await route.fallback()
            return
        await route.fetch()
        await route.abort()

    async with shop_page(shop) as page:
        await page.route("**/orders", lose_answer)
        await page.get_by_role("button", name="Order").click()
        await expect(page.get_by_role("alert")).to_contain_text("did not answer")
        await page.unroute("**/orders")
        await page.get_by_label("Quantity").fill("2")
        await page.get_by_role("button", name="Order").click()
        await expect(page.locator("article")).to_have_count(2)
        assert sorted(row["quantity"] for row in await shop.db.fetch("SELECT * FROM orders")) == [2, 3]

        await page.route("**/approval", lambda route: route.abort())
        await page.get_by_role("button", name="Approve").first.click()
        await expect(page.get_by_role("alert")).to_contain_text("did not answer")
