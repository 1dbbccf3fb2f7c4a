"""Fixtures that pytest finds by itself. Define `queuety_app` to return your app, and use `queuety_env`."""

import os
from collections.abc import AsyncIterator
from importlib.util import find_spec

import pytest

from queuety_async.app import Queuety
from queuety_async.testing.environment import Environment, isolated, throwaway_dsn

if find_spec("pytest_asyncio"):
    from pytest_asyncio import fixture as async_fixture
else:
    async_fixture = pytest.fixture  # type: ignore[assignment]


@pytest.fixture(scope="session")
def queuety_dsn() -> str:
    """`QUEUETY_TEST_DSN`, or else a throwaway PostgreSQL."""
    return os.environ.get("QUEUETY_TEST_DSN") or throwaway_dsn()


@pytest.fixture
def queuety_app() -> Queuety:
    """An empty app. Override this fixture to return your own."""
    return Queuety()


@async_fixture
async def queuety_env(queuety_app: Queuety, queuety_dsn: str) -> AsyncIterator[Environment]:
    """`queuety_app`, open on a fresh schema."""
    async with isolated(queuety_app, queuety_dsn) as environment:
        yield environment
