import pytest

from queuety_async.localdb import throwaway
from tests.support.proxy import proxy
from tests.support.workers import worker_processes


@pytest.fixture(scope="package")
def server():
    """A server of these tests' own, since they crash it."""
    with throwaway(settings={"fsync": "off"}) as server:
        yield server


@pytest.fixture
def queuety_dsn(server):
    return server.dsn


@pytest.fixture
async def network(server, env):
    async with proxy(server.socket_path) as running:
        yield running


@pytest.fixture
async def workers(env, conn):
    """Starts processes that run `tests.faults.remote`."""
    await conn.execute("CREATE TABLE effects (pid integer)")
    async with worker_processes(env.dsn, env.schema, module="tests.faults.remote") as workers:
        yield workers
