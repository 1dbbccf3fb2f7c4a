import asyncio
import os
import signal
from contextlib import AsyncExitStack

import asyncpg
import pytest
from hypothesis import settings

from queuety_async import Queuety
from queuety_async.testing.environment import isolated, throwaway_dsn
from tests.support.schemas import ReusedSchema

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell has background jobs ignore Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Containers often set this. Each process that a test starts would then compile the whole package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_quick_case = set()
    for item in items:
        if item.get_closest_marker("slow_after_first") and not item.get_closest_marker("slow"):
            if item.function in has_quick_case:
                item.add_marker(pytest.mark.slow)
            has_quick_case.add(item.function)


@pytest.fixture(scope="session")
def reused_schema():
    return ReusedSchema(throwaway_dsn())


@pytest.fixture
async def env(queuety_app, queuety_dsn, reused_schema):
    """A test that has a server of its own may restart or replace it, so it gets a schema of its own too."""
    is_usual_server = queuety_dsn == throwaway_dsn()
    opening = (
        reused_schema.environment(queuety_app) if is_usual_server else isolated(queuety_app, queuety_dsn)
    )
    async with opening as environment:
        yield environment


@pytest.fixture
def app(env):
    """An open app on an empty schema. Handlers may be added at any time."""
    return env.app


@pytest.fixture
async def open_app(env):
    """Opens another app on the same schema, as another process would."""
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(Queuety(env.dsn, schema=env.schema, **options))


@pytest.fixture
async def conn(env):
    """A connection of the user's own, which finds the views without a schema's name."""
    connection = await asyncpg.connect(env.dsn, server_settings={"search_path": env.schema})
    yield connection
    await connection.close()


@pytest.fixture(autouse=True)
def no_task_is_leaked():
    """Closing a test's loop cancels what was left running, so that is where a leak shows."""
    leaked = []
    cancel_all = asyncio.runners._cancel_all_tasks

    def note(loop):
        tasks = asyncio.all_tasks(loop)
        leaked.extend(task for task in tasks if "queuety_async" in repr(task))
        cancel_all(loop)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio.runners, "_cancel_all_tasks", note)
        yield
    assert not leaked
