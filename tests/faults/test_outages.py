"""A database that crashes, and connections that drop or go silent."""

import asyncio
import itertools
import shutil
import ssl
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest

from queuety_async import DatabaseUnavailable, Queuety, State, current
from tests.faults import remote
from tests.support.waiting import eventually

LISTENERS = "SELECT count(*) FROM pg_stat_activity WHERE query ~ '^(LISTEN .*|SELECT)$' AND state = 'idle'"


@asynccontextmanager
async def crashed(server):
    await asyncio.to_thread(server.stop, "immediate")
    try:
        yield
    finally:
        await asyncio.to_thread(server.start)


@pytest.fixture
async def far_app(env, network):
    """An app whose connections go through the proxy."""
    async with Queuety(network.dsn, schema=env.schema) as app:
        yield app


async def test_work_that_ends_during_a_crash_is_settled_and_not_redone(app, server):
    calls, may_end = Counter(), asyncio.Event()

    @app.job
    async def job() -> str:
        calls["job"] += 1
        await may_end.wait()
        return "done"

    @app.step
    async def step(state: State) -> State:
        calls["step"] += 1
        await may_end.wait()
        return {"is_done": True}

    handles = [await job.dispatch(), await app.workflow("run").then(step).dispatch({})]
    async with app.worker(lease=300):
        results = asyncio.gather(*(handle.result(timeout=60) for handle in handles))
        await eventually(lambda: len(calls) == 2)
        async with crashed(server):
            may_end.set()
            with pytest.raises(DatabaseUnavailable):
                await job.dispatch()
        assert await results == ["done", {"is_done": True}]
    assert calls == {"job": 1, "step": 1}


async def test_a_handler_that_meets_an_outage_fails_only_that_attempt(app, server):
    started, may_go_on, has_tried = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @app.job(backoff=[0.01])
    async def spend() -> int:
        started.set()
        await may_go_on.wait()
        try:
            await current().charge(1)
        finally:
            has_tried.set()
        return current().attempt

    job = await spend.dispatch()
    async with app.worker(lease=300):
        await started.wait()
        async with crashed(server):
            may_go_on.set()
            await has_tried.wait()
        assert await job.result(timeout=20) == 2
    assert (await job.status()).spend == 1


@pytest.mark.slow
@pytest.mark.parametrize("queuety_app", [remote.app], ids=["processes"])
async def test_every_dispatch_that_returned_is_run_once_across_crashes(server, workers):
    fleet = [await workers.start("--lease", 300) for _ in range(2)]
    jobs = []

    async def dispatch_for_ever():
        while True:
            with suppress(DatabaseUnavailable):
                jobs.append(await remote.quick.dispatch())
            await asyncio.sleep(0.005)

    async def both_work():
        seen = len(workers.ledger.entries())
        await eventually(lambda: len({entry.pid for entry in workers.ledger.entries()[seen:]}) == 2, 40)

    async with asyncio.TaskGroup() as tasks:
        dispatchers = [tasks.create_task(dispatch_for_ever()) for _ in range(4)]
        for _ in range(3):
            await both_work()
            async with crashed(server):
                pass
        await both_work()
        for dispatcher in dispatchers:
            dispatcher.cancel()

    await asyncio.gather(*(job.result(timeout=40) for job in jobs))
    ran = Counter(entry.job for entry in workers.ledger.entries("quick"))
    assert {ran[job.id] for job in jobs} == {1}
    assert [worker.returncode for worker in fleet] == [None, None]


@pytest.mark.slow
async def test_nobody_is_reaped_for_an_outage_that_outlasts_the_lease(app, server):
    @app.job
    async def nothing() -> None: ...

    async with app.worker(lease=3) as one, app.worker(lease=3) as other:
        before = {one.id, other.id}
        async with crashed(server):
            await asyncio.sleep(3.5)
        await (await nothing.dispatch()).result(timeout=20)
        await asyncio.sleep(4)
        assert {id for (id,) in await app.db.fetch("SELECT id FROM queuety.workers")} == before


@pytest.mark.parametrize("queuety_app", [remote.app], ids=["processes"])
@pytest.mark.slow
async def test_a_new_worker_reaps_nobody_for_the_time_that_recovery_took(app, env, server, workers):
    slow_to_return = await workers.start()
    job = await remote.held.dispatch()
    await workers.ledger.wait_for("started")
    slow_to_return.freeze()
    async with crashed(server):
        pass
    await env.advance(600)  # from the server's start to the end of its recovery

    assert await app.worker(queues=["other"]).flush() == 0
    assert (await job.status()).status == "processing"
    await env.advance(31)
    await app.worker(queues=["other"]).flush()
    assert (await job.status()).status == "pending"


async def test_jobs_claimed_in_a_lost_reply_are_not_stranded(far_app, network, conn):
    attempts = []

    @far_app.job(max_attempts=1)
    async def work() -> None:
        attempts.append(current().attempt)

    async with far_app.worker(lease=3600):
        await (await work.dispatch()).result(timeout=20)
        async with conn.transaction():
            await work.options(connection=conn).dispatch()
            # The next claim waits here for its token, so it is certain to be the one that takes the job.
            await conn.execute("ALTER SEQUENCE claims OWNED BY NONE")
            await eventually(lambda: conn.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
            network.silence(b".exchange_")
        await eventually(lambda: conn.fetchval("SELECT count(*) FROM jobs WHERE status = 'processing'"))
        assert attempts == [1]
        await network.cut()
        await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM jobs"))
    assert attempts == [1, 1]


async def test_a_step_whose_settlement_loses_its_reply_moves_its_run_once(far_app, network):
    drops = []

    @far_app.step
    async def add(state: State) -> State:
        if not drops:
            drops.append(network.drop_reply(b"a marker"))
        return {"count": state["count"] + 1, "note": "a marker"}

    run = await far_app.workflow("twice").then(add).then(add).dispatch({"count": 0})
    async with far_app.worker(lease=3600):
        assert (await run.result(timeout=20))["count"] == 2
    assert drops[0].is_set()
    assert (await run.status()).budget.transitions == 2


async def test_a_transaction_whose_commit_loses_its_reply_is_not_repeated(far_app, network, env, conn):
    await conn.execute("CREATE TABLE payments (amount integer)")

    @far_app.job(backoff=[0.01])
    async def pay() -> None:
        await (await current().transaction()).execute(f"INSERT INTO {env.schema}.payments VALUES (5)")

    dropped = network.drop_reply(b"payments")
    job = await pay.dispatch()
    await far_app.worker().flush()
    assert dropped.is_set()
    assert (await job.status()).status == "completed"
    assert await conn.fetchval("SELECT count(*) FROM payments") == 1


async def test_a_dispatch_that_loses_its_reply_says_so_and_is_not_doubled(far_app, network, conn):
    @far_app.job
    async def greet(name: str) -> None: ...

    network.drop_reply(b"Ana")
    with pytest.raises(DatabaseUnavailable, match="may or may not be stored"):
        await greet.dispatch("Ana")
    await greet.dispatch("Bo")
    names = await conn.fetch("SELECT payload ->> 'name' FROM job_status ORDER BY id")
    assert [name for (name,) in names] == ["Ana", "Bo"]


async def test_a_keyed_dispatch_that_loses_its_reply_is_safe_to_repeat(far_app, network, conn):
    keyed = far_app.workflow("wait").wait_for_signal("go").idempotency_key("order:1")
    network.drop_reply(b"order:1")
    with pytest.raises(DatabaseUnavailable):
        await keyed.dispatch({})
    run = await keyed.dispatch({})
    assert await conn.fetchval("SELECT array_agg(id) FROM workflow_status") == [run.id]


@pytest.mark.parametrize("fault", ["dies", pytest.param("goes silent", marks=pytest.mark.slow)])
async def test_a_lost_listener_is_replaced_and_polling_stands_in(far_app, network, conn, fault):
    @far_app.job
    async def nothing() -> None: ...

    listener = LISTENERS.replace("count(*)", "max(pid)")
    async with far_app.worker():
        old = await eventually(lambda: conn.fetchval(listener))
        if fault == "dies":
            await conn.execute("SELECT pg_terminate_backend($1)", old)
        else:
            assert network.silence(b"LISTEN") == 1
        await (await nothing.dispatch()).result(timeout=8)
        await eventually(lambda: conn.fetchval(f"{LISTENERS} AND pid <> $1", old))


async def test_connections_cut_at_any_moment_never_end_a_worker(app, conn):
    ran, numbers = Counter(), itertools.count()

    @app.job
    async def count(number: int) -> None:
        ran[number] += 1

    cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'queuety'"
    async with app.worker(lease=300, concurrency=5):
        for round in range(30):
            await app.jobs.dispatch_many([count.bind(next(numbers)) for _ in range(20)], connection=conn)
            await asyncio.sleep(round / 2000)
            await conn.execute(cut)
        await eventually(lambda: conn.fetchval("SELECT count(*) = 0 FROM jobs"))
    assert ran == Counter(range(600))


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("postgresql://ana:s3cret@/db?host={directory}&port=1", "{directory}.*No such file"),
        ("postgresql://ana:s3cret@/db?host={directory}&port=5432", '{directory}.*"ana" does not exist'),
        ("postgresql://postgres:s3cret@{proxy}/postgres", "{proxy}: .+"),
        ("postgresql://ana:s3cret/more@{proxy}/db", "not a PostgreSQL URL"),
        ("postgresql://ana:s3cret#more@{proxy}/db", "not a PostgreSQL URL"),
        ("postgresql+asyncpg://ana:s3cret?more@{proxy}/db", "not a PostgreSQL URL"),
        ("postgresql://ana:more@s3cret@{proxy}/db", "not a PostgreSQL URL"),
        ("postgresql://ana:s3cret@{proxy}/db?sslmode=perhaps", "wrong option"),
        ("postgresql://ana:s3cret@127.0.0.1:99999/db", "wrong option|127.0.0.1:99999"),
        ("host={directory} password=s3cret", "not a PostgreSQL URL"),
    ],
)
async def test_a_wrong_dsn_gives_one_line_with_the_cause_and_no_password(server, network, dsn, expected):
    places = {"directory": server.directory, "proxy": network.dsn.split("@")[1].split("/")[0]}
    with pytest.raises(DatabaseUnavailable, match=expected.format(**places)) as caught:
        async with Queuety(dsn.format(**places)):
            pass
    assert "\n" not in str(caught.value)
    assert "s3cret" not in f"{caught.value!r} {caught.value.__cause__!r}"


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")
async def test_a_certificate_that_does_not_verify_is_named_as_the_cause(tmp_path):
    pem = tmp_path / "server.pem"
    options = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=elsewhere"]
    await (await asyncio.create_subprocess_exec("openssl", *options, "-keyout", pem, "-out", pem)).wait()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)

    async def greet(reader, writer):
        await reader.readexactly(8)
        writer.write(b"S")
        with suppress(OSError):
            await writer.start_tls(tls)
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as listener:
        port = listener.sockets[0].getsockname()[1]
        with pytest.raises(DatabaseUnavailable, match="certificate verify failed"):
            async with Queuety(f"postgresql://ana@127.0.0.1:{port}/db?sslmode=verify-full&sslrootcert={pem}"):
                pass


async def test_a_worker_process_with_no_server_exits_with_one_line(server, workers):
    worker = await workers.start(QUEUETY_DSN=f"postgresql://ana:s3cret@/db?host={server.directory}&port=1")
    assert await worker.wait() != 0
    [line] = worker.output.splitlines()
    assert str(server.directory) in line
    assert "s3cret" not in line
