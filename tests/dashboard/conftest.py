from contextlib import AsyncExitStack

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from queuety_async.dashboard import Dashboard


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
