import secrets

import pytest

from queuety_async.localdb import throwaway
from tests.support.proxy import proxy


@pytest.fixture(scope="package")
def server():
    """A server of these tests' own, since they need its socket and make roles."""
    with throwaway(settings={"fsync": "off"}) as server:
        yield server


@pytest.fixture
def queuety_dsn(server):
    return server.dsn


@pytest.fixture
async def network(server):
    async with proxy(server.socket_path) as running:
        yield running


@pytest.fixture
async def database(conn):
    name = f"db_{secrets.token_hex(4)}"
    await conn.execute(f"CREATE DATABASE {name}")
    yield name
    await conn.execute(f"DROP DATABASE {name} WITH (FORCE)")
