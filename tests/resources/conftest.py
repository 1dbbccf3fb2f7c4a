from contextlib import AsyncExitStack

import pytest

from tests.resources.gates import Gates


@pytest.fixture
def gates(app):
    return Gates(app)


@pytest.fixture
async def start_worker(app):
    """Starts a worker that runs until the test ends. With no ramp, order depends on admission alone."""
    async with AsyncExitStack() as stack:
        yield lambda of=app, **options: stack.enter_async_context(
            of.worker(**{"drain_timeout": 0, "system_memory_awareness": False} | options)
        )


@pytest.fixture
def no_polls(monkeypatch):
    """Whatever happens now was not found by a poll."""
    monkeypatch.setattr("queuety_async.worker.claiming.claim_planner.POLL", 3600)
    monkeypatch.setattr("queuety_async.worker.maintenance.maintainer.POLL", 3600)
