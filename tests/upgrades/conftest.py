import io
import secrets
import shutil
import subprocess
import tarfile

import asyncpg
import pytest

from queuety_async.testing.environment import drop_schema
from tests.support.workers import ROOT, worker_processes

COMMIT_OF_0_1_0 = "8c67838"


@pytest.fixture(scope="session")
def release_0_1_0(tmp_path_factory):
    """A folder with all of 0.1.0, as it was released."""
    folder = tmp_path_factory.mktemp("release-0.1.0")
    archive = subprocess.check_output(["git", "archive", COMMIT_OF_0_1_0], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # early releases of 3.11 have none
        files.extractall(folder)
    return folder


@pytest.fixture
def next_release(tmp_path):
    """A copy of this release, for a test to change."""
    folder = tmp_path / "next-release"
    for part in ("queuety_async", "sql"):
        shutil.copytree(ROOT / part, folder / part)
    return folder


@pytest.fixture
async def schema(queuety_dsn):
    """The name of a schema that doesn't exist yet."""
    name = f"upgraded_{secrets.token_hex(4)}"
    yield name
    await drop_schema(queuety_dsn, name)


@pytest.fixture
async def admin(queuety_dsn, schema):
    """A superuser's connection, which finds what is in `schema` without its name."""
    connection = await asyncpg.connect(queuety_dsn, server_settings={"search_path": schema})
    yield connection
    await connection.close()


@pytest.fixture
async def processes(queuety_dsn, schema):
    async with worker_processes(queuety_dsn, schema) as workers:
        yield workers


@pytest.fixture
def start_0_1_0(processes, release_0_1_0):
    """Starts a Python program that imports 0.1.0."""
    return lambda *arguments, **environment: processes.python(
        *arguments, PYTHONPATH=str(release_0_1_0), **environment
    )


@pytest.fixture
async def schema_of_0_1_0(start_0_1_0, schema):
    """`schema`, as 0.1.0 installs it."""
    process = await start_0_1_0("-m", "queuety_async", "migrate", "--schema", schema)
    assert await process.wait() == 0
    return schema
