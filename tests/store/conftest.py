import secrets

import pytest

from tests.faults.conftest import network, queuety_dsn, server

__all__ = ["network", "queuety_dsn", "server"]


@pytest.fixture
async def database(conn):
    name = f"db_{secrets.token_hex(4)}"
    await conn.execute(f"CREATE DATABASE {name}")
    yield name
    await conn.execute(f"DROP DATABASE {name} WITH (FORCE)")
