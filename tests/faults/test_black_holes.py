"""A network that loses every packet, so that not even the kernel gets an answer."""

import asyncio
import ctypes
import socket
import struct
import sys
from functools import partial

import pytest

from queuety_async import DatabaseUnavailable, Queuety, current
from queuety_async.store import keepalive
from tests.support.waiting import eventually, reaches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs socket filters")

SO_ATTACH_FILTER = 26
ACCEPT_NOTHING = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))


def lose_packets(network, marker=b""):
    """The proxy's ends of its open connections drop all that reaches them. New connections work."""
    for link in (link for link in network._links if marker in link.sent):
        link._client_writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(ACCEPT_NOTHING))
        )


@pytest.fixture
async def far_app(env, network, monkeypatch):
    monkeypatch.setattr(keepalive, "LONGEST_SILENCE", 1)
    async with Queuety(network.dsn, schema=env.schema) as app:
        yield app


@pytest.mark.parametrize(("call", "then"), [("signal", "completed"), ("cancel", "cancelled")])
@pytest.mark.slow_after_first
async def test_a_call_sent_into_a_black_hole_fails_and_the_next_one_works(far_app, app, network, call, then):
    run = await far_app.workflow("wait").wait_for_signal("go").dispatch()
    move = partial(run.signal, "go") if call == "signal" else run.cancel
    await run.status()
    lose_packets(network)
    with pytest.raises(DatabaseUnavailable, match="Lost the connection"):
        await asyncio.wait_for(move(), 10)
    assert (await app.workflows.get(run.id).status()).status == "waiting_for_signal"
    await move()
    assert (await app.workflows.get(run.id).status()).status == then


@pytest.mark.slow
async def test_a_call_waits_for_a_lock_for_as_long_as_the_network_answers(far_app, network, conn):
    run = await far_app.workflow("wait").wait_for_signal("go").dispatch()
    async with conn.transaction():
        await conn.execute("LOCK runs")
        status = asyncio.ensure_future(run.status())
        await eventually(lambda: conn.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        await asyncio.wait([status], timeout=3)
        assert not status.done()
        lose_packets(network)
        with pytest.raises(DatabaseUnavailable, match="Lost the connection"):
            await asyncio.wait_for(status, 10)


@pytest.mark.slow
async def test_a_handler_that_times_out_in_a_black_hole_gives_its_slot_back(far_app, app, network):
    @far_app.job(timeout=0.3, max_attempts=1)
    async def query() -> None:
        connection = await current().transaction()
        lose_packets(network, b"mark_transaction")
        await connection.execute("SELECT")

    job = await query.dispatch()
    async with far_app.worker(drain_timeout=0):
        assert "timeout" in (await reaches(app.jobs.get(job.id), "buried", 10)).error
