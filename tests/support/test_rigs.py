import asyncio
import time
from contextlib import AsyncExitStack

import asyncpg
import pytest

from queuety_async.localdb import throwaway
from tests.support.pgbouncer import pgbouncer
from tests.support.proxy import proxy

LOST = (asyncpg.ConnectionDoesNotExistError, asyncpg.InterfaceError, ConnectionError)


@pytest.fixture(scope="module")
def server():
    with throwaway() as server:
        yield server


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(dsn, **options):
            connection = await asyncpg.connect(dsn, **options)
            stack.callback(connection.terminate)
            return connection

        yield connect


@pytest.fixture
async def direct(server, connect):
    connection = await connect(server.dsn)
    await connection.execute("DROP TABLE IF EXISTS notes; CREATE TABLE notes (body text)")
    return connection


@pytest.fixture
async def network(server):
    async with proxy(server.socket_path) as running:
        yield running


async def is_stuck(task):
    done, _ = await asyncio.wait([task], timeout=0.1)
    return not done


async def test_the_proxy_carries_large_values_and_cancellations(network, connect):
    connection = await connect(network.dsn)
    large = "x" * 3_000_000
    assert await connection.fetchval("SELECT $1::text", large) == large
    with pytest.raises(TimeoutError):
        await connection.execute("SELECT pg_sleep(600)", timeout=0.05)
    assert await connection.fetchval("SELECT 1") == 1


async def test_the_proxy_lets_nobody_in_without_its_password(network, connect):
    with pytest.raises(LOST):
        await connect(network.dsn, password="wrong")


async def test_a_cut_closes_both_ends_and_new_connections_work(network, connect, direct):
    connection = await connect(network.dsn)
    await connection.execute("SELECT pg_advisory_lock(1)")
    await network.cut()
    with pytest.raises(LOST):
        await connection.execute("SELECT 1")
    await direct.execute("SELECT pg_advisory_lock(1)")
    assert await (await connect(network.dsn)).fetchval("SELECT 1") == 1


async def test_silence_holds_queries_and_new_connections_until_it_ends(network, connect, direct):
    connection = await connect(network.dsn)
    network.silence()
    insert = asyncio.create_task(connection.execute("INSERT INTO notes VALUES ('late')"))
    newcomer = asyncio.create_task(connect(network.dsn))
    assert await is_stuck(insert)
    assert await is_stuck(newcomer)
    assert await direct.fetchval("SELECT count(*) FROM notes") == 0
    network.resume()
    assert await insert == "INSERT 0 1"
    assert await (await newcomer).fetchval("TABLE notes") == "late"


async def test_a_silenced_listener_hears_nothing_while_its_replacement_does(network, connect):
    async def listen():
        heard = asyncio.Queue()
        await (await connect(network.dsn)).add_listener("news", lambda *event: heard.put_nowait(event[-1]))
        return heard

    silenced, sender = await listen(), await connect(network.dsn)
    assert network.silence(b"LISTEN") == 1
    replacement = await listen()
    await sender.execute("NOTIFY news, 'hello'")
    assert await replacement.get() == "hello"
    hearing = asyncio.create_task(silenced.get())
    assert await is_stuck(hearing)
    network.resume()
    assert await hearing == "hello"


@pytest.mark.parametrize("marker", [b"INTO notes", b"unanswered"], ids=["text", "argument"])
@pytest.mark.parametrize("cache_size", [100, 0], ids=["prepared before", "prepared anew"])
async def test_a_dropped_reply_follows_the_commit_once(network, connect, direct, marker, cache_size):
    insert = "INSERT INTO notes SELECT $1::text FROM pg_sleep(0.02) RETURNING body"
    connection = await connect(network.dsn, statement_cache_size=cache_size)
    await connection.fetchval(insert, "first")
    dropped = network.drop_reply(marker)
    with pytest.raises(LOST):
        await connection.fetchval(insert, "unanswered")
    assert dropped.is_set()
    assert await direct.fetchval("SELECT count(*) FROM notes") == 2
    assert await (await connect(network.dsn)).fetchval(insert, "unanswered") == "unanswered"


async def test_in_a_transaction_the_commits_reply_is_the_one_dropped(network, connect, direct):
    connection = await connect(network.dsn)
    network.drop_reply(b"INTO notes")
    await connection.execute("BEGIN")
    await connection.execute("INSERT INTO notes VALUES ('one')")
    await connection.copy_records_to_table("notes", records=[("two",)])
    with pytest.raises(LOST):
        await connection.execute("COMMIT")
    assert await direct.fetchval("SELECT count(*) FROM notes") == 2


async def test_a_delay_is_added_in_each_direction(network, connect):
    connection = await connect(network.dsn)
    network.delay = 0.05
    started = time.monotonic()
    await connection.execute("SELECT generate_series(1, 10000)")
    assert time.monotonic() - started >= 0.099


async def test_pgbouncer_lends_a_server_connection_for_one_transaction(server, connect):
    backend = "SELECT pg_backend_pid()"
    with pgbouncer(server) as pooler:
        one, other = [await connect(pooler.dsn, statement_cache_size=0) for _ in range(2)]
        async with one.transaction(), other.transaction():
            backends = {await one.fetchval(backend), await other.fetchval(backend)}
        assert len(backends) == 2
        borrowed = set()
        for _ in backends:
            async with one.transaction():
                borrowed.add(await one.fetchval(backend))
        assert borrowed == backends
        assert pooler.socket_path.parent.stat().st_mode & 0o777 == 0o700
    assert not pooler.socket_path.parent.exists()
