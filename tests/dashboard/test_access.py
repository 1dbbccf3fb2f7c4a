import asyncio
import socket
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI
from starlette.exceptions import HTTPException

from queuety_async import InvalidDefinition, Queuety
from queuety_async.dashboard import Dashboard, serve
from tests.dashboard.browser import served
from tests.support.waiting import eventually

PAUSE = {"kind": "queue", "name": "mail"}


async def paused(conn):
    return await conn.fetchval("SELECT count(*) FROM budget_usage WHERE is_paused")


def test_mounting_takes_an_authorisation_callback(app):
    with pytest.raises(TypeError, match="authorize"):
        Dashboard(app)
    with pytest.raises(InvalidDefinition, match="authorize"):
        Dashboard(app, authorize=None)
    with pytest.raises(InvalidDefinition, match="actions"):
        Dashboard(app, authorize=bool, actions="false")


async def test_nothing_is_served_to_one_whom_the_callback_refuses(mount, conn):
    async def is_staff(request):
        return request.headers.get("x-user") == "ana"

    client = await mount(is_staff, actions=True)
    for path in ("", "jobs/1", "static/dashboard.css", "elsewhere"):
        assert (await client.get(path)).status_code == 403
    refused = await client.post("budgets/pause", data=PAUSE, headers={"sec-fetch-site": "same-origin"})
    assert (refused.status_code, await paused(conn)) == (403, 0)
    assert (await client.get("", headers={"x-user": "ana"})).status_code == 200


async def test_the_callback_can_ask_for_a_password(mount):
    def ask(_):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})

    response = await (await mount(ask)).get("")
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Basic")


async def test_it_is_read_only_by_default(mount, conn):
    client = await mount()
    response = await client.post("budgets/pause", data=PAUSE, headers={"sec-fetch-site": "same-origin"})
    assert (response.status_code, await paused(conn)) == (403, 0)
    assert 'method="post"' not in (await client.get("budgets")).text


@pytest.mark.parametrize(
    ("headers", "is_taken"),
    [
        ({"sec-fetch-site": "same-origin"}, True),
        ({"origin": "http://localhost"}, True),
        ({}, False),
        ({"origin": "null"}, False),
        ({"origin": "http://["}, False),
        ({"origin": "http://localhost:81"}, False),
        ({"origin": "http://localhost.example"}, False),
        ({"sec-fetch-site": "same-site", "origin": "http://localhost"}, False),
        ({"sec-fetch-site": "cross-site"}, False),
    ],
)
async def test_an_action_is_taken_only_from_the_same_origin(app, mount, conn, headers, is_taken):
    await app.queues.set_budget("*", 1)
    response = await (await mount(actions=True)).post("budgets/pause", data=PAUSE, headers=headers)
    assert (response.status_code, await paused(conn)) == ((200, 1) if is_taken else (403, 0))


async def test_a_link_cannot_take_an_action(mount, conn):
    response = await (await mount(actions=True)).get("budgets/pause", params=PAUSE)
    assert (response.status_code, await paused(conn)) == (404, 0)


async def test_standalone_it_listens_on_loopback_checks_the_host_and_stops_when_cancelled(app):
    async with served(app) as url, httpx.AsyncClient(trust_env=False) as client:
        port = httpx.URL(url).port
        assert url.startswith(f"http://127.0.0.1:{port}/?token=")
        for host, status in {
            f"LOCALHOST:{port}": 200,
            "other.example": 400,
            "localhost.example:1": 400,
        }.items():
            assert (await client.get(url, headers={"host": host})).status_code == status
    with socket.create_server(("127.0.0.1", port)):
        assert not [task for task in asyncio.all_tasks() if "uvicorn" in repr(task)]


async def test_standalone_it_lets_in_only_those_who_have_opened_its_link(app):
    async with served(app) as url, served(app) as other, httpx.AsyncClient(trust_env=False) as client:
        home, token = url.split("?")
        assert token not in other
        for path in ("", "jobs", "static/dashboard.css", "?token=", "?token=ż", "?" + other.split("?")[1]):
            refused = await client.get(home + path)
            assert (refused.status_code, dict(client.cookies)) == (403, {})
        for address in (url, other, home, home + "jobs"):
            assert (await client.get(address)).status_code == 200


@pytest.mark.parametrize("password", [None, ""])
async def test_beyond_loopback_it_does_not_listen_without_a_password(app, monkeypatch, password):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InvalidDefinition, match="needs a password"):
        await serve(app, "0.0.0.0", password=password)


async def test_with_a_password_it_serves_only_those_who_give_it(app):
    async with served(app, password="żółć:1") as url, httpx.AsyncClient(trust_env=False) as client:
        for options in ({}, {"auth": ("ana", "żółć")}, {"headers": {"authorization": "Basic x"}}):
            refused = await client.get(url, **options)
            assert (refused.status_code, refused.headers["www-authenticate"][:5]) == (401, "Basic")
        assert (await client.get(url, auth=("ana", "żółć:1"), headers={"host": "ops"})).status_code == 200


async def test_a_port_that_is_taken_is_named(app):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InvalidDefinition, match=f"127.0.0.1:{port}.*in use"):
            await serve(app, port=port)


def test_without_its_extra_the_import_names_the_extra():
    script = "import sys; sys.modules['jinja2'] = None; import queuety_async.dashboard"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "queuety-async[dashboard]" in done.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize("path", ["/ops/jobs", "/api/ops/jobs"])
async def test_it_works_behind_a_proxy_that_adds_a_prefix(app, path):
    site = FastAPI(root_path="/api")
    site.mount("/ops", Dashboard(app, authorize=lambda _: True))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://localhost") as client:
        assert 'href="/api/ops/budgets"' in (await client.get(path)).raise_for_status().text
        assert (await client.get(path.replace("jobs", "static/dashboard.css"))).status_code == 200


async def test_on_an_empty_database_it_starts_and_waits_for_the_schema(env, conn):
    schema = f"{env.schema}_later"
    async with (
        served(Queuety(env.dsn, schema=schema, migrate=False)) as url,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        early = await client.get(url)
        assert (early.status_code, "queuety migrate" in early.text) == (503, True)

        async def is_served():
            return (await client.get(url)).status_code == 200

        async with Queuety(env.dsn, schema=schema):
            await eventually(is_served)
    await conn.execute(f'DROP SCHEMA "{schema}" CASCADE')
