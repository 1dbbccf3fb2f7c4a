from contextlib import AsyncExitStack

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from queuety_async.dashboard import Dashboard
from tests.dashboard.browser import chromium, served


@pytest.fixture
async def mount(app):
    """Gives a client of a dashboard that is mounted in another application."""
    async with AsyncExitStack() as stack:

        async def mount(authorize=lambda _: True, **options):
            site = Starlette(routes=[Mount("/ops/queue", Dashboard(app, authorize=authorize, **options))])
            client = httpx.AsyncClient(
                transport=httpx.ASGITransport(site), base_url="http://localhost/ops/queue/"
            )
            return await stack.enter_async_context(client)

        yield mount


@pytest.fixture
async def link(app):
    async with served(app, actions=True) as link:
        yield link


@pytest.fixture
def url(link):
    return link.partition("?")[0]


@pytest.fixture
def device():
    return {}


@pytest.fixture
async def page(link, url, device):
    """A page in a browser that has opened the link. Parametrize `device` for other than a desktop."""
    async with chromium() as browser:
        page = await browser.new_page(base_url=url, **device)
        await page.request.get(link)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


@pytest.fixture
def work(app):
    @app.job
    async def work(text: str = ""): ...

    return work


@pytest.fixture
async def post(mount):
    client = await mount(actions=True)

    async def post(path, status=200, /, **form):
        response = await client.post(path, data=form, headers={"sec-fetch-site": "same-origin"})
        assert response.status_code == status, response.text
        assert response.headers["content-type"].startswith("text/plain")
        return response.text

    return post
