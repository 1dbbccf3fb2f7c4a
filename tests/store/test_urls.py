"""libpq's URLs, as hosted databases hand them out."""

import asyncio
import socket
import subprocess
from contextlib import contextmanager

import asyncpg
import pytest

from queuety_async import DatabaseUnavailable, Queuety
from queuety_async.localdb import throwaway
from queuety_async.localdb.account import hand_over
from queuety_async.store.address import Address
from tests.support.proxy import proxy


async def ask(dsn, sql="SELECT 1"):
    address = Address.of(dsn, "queuety")
    await address.probe()
    connection = await address.connect()
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


@contextmanager
def silent_port():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


async def test_options_that_demand_nothing_are_accepted_and_settings_reach_the_server(network):
    options = (
        "connect_timeout=5&channel_binding=prefer&gssencmode=disable&keepalives=1&keepalives_idle=30&sslsni=1"
        "&sslcompression=0&client_encoding=latin1&load_balance_hosts=random&target_session_attrs=read-write"
        "&fallback_application_name=shop&options=-c%20work_mem%3D5MB&lock_timeout=7s&sslcertmode=allow"
    )
    names = "ARRAY['application_name', 'work_mem', 'lock_timeout', 'client_encoding']"
    settings = f"SELECT ARRAY(SELECT current_setting(unnest({names})))"
    assert await ask(f"{network.dsn}&{options}\n", settings) == ["shop", "5MB", "7s", "UTF8"]


async def test_hostaddr_is_where_it_connects(network):
    assert await ask(network.dsn.replace("127.0.0.1", "db.invalid") + "&hostaddr=127.0.0.1") == 1


@pytest.mark.parametrize(
    "option",
    [
        "channel_binding=require",
        "connect_timeout=soon",
        "gssencmode=require",
        "replication=database",
        "require_auth=scram-sha-256",
        "requirepeer=postgres",
        "sslcrldir=/etc/crl",
        "sslrootcert=system",
    ],
)
async def test_an_option_that_cannot_be_kept_is_refused_by_name(network, option):
    with pytest.raises(DatabaseUnavailable, match=f"the DSN's {option.partition('=')[0]}") as refusal:
        await ask(f"{network.dsn}&{option}")
    assert network.password not in str(refusal.value)


@pytest.mark.parametrize("password", ["sec/ret", "sec?ret", "sec#ret", "sec@ret", "12/sec"])
async def test_a_password_that_is_not_escaped_is_never_quoted(password):
    with pytest.raises(DatabaseUnavailable, match="percent-encoded") as refusal:
        await ask(f"postgresql://user:{password}@127.0.0.1:1/shop")
    assert not {"sec", "ret"} & set(str(refusal.value).split())


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="it reads Linux's options")
@pytest.mark.parametrize(
    ("options", "expected"),
    [("", (1, 10, 2)), ("&keepalives_idle=40&keepalives_count=5", (1, 40, 5)), ("&keepalives=0", (0,))],
)
async def test_keepalive_is_on_by_default_and_follows_the_url(network, options, expected):
    connection = await Address.of(network.dsn + options, "queuety").connect()
    read = connection.socket.getsockopt
    found = (
        read(socket.SOL_SOCKET, socket.SO_KEEPALIVE),
        read(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE),
        read(socket.IPPROTO_TCP, socket.TCP_KEEPCNT),
    )
    await connection.close()
    assert found[: len(expected)] == expected


@pytest.mark.slow
async def test_connect_timeout_ends_the_wait_for_a_silent_host():
    with silent_port() as port, pytest.raises(DatabaseUnavailable, match="did not answer in time"):
        await asyncio.wait_for(ask(f"postgresql://user@127.0.0.1:{port}/shop?connect_timeout=1"), 8)


@pytest.mark.parametrize("form", ["libpq", "sqlalchemy"])
@pytest.mark.slow_after_first
async def test_the_second_host_is_reached_when_the_first_is_silent(env, network, form):
    with silent_port() as port:
        dsn = network.dsn.replace("@", f"@127.0.0.1:{port},")
        if form == "sqlalchemy":
            hosts = "&".join(f"host={host}" for host in dsn.split("@")[1].split("/")[0].split(","))
            dsn = f"postgresql+asyncpg://postgres:{network.password}@/postgres?{hosts}&ssl=disable"
        async with asyncio.timeout(8), Queuety(dsn, schema=env.schema) as app:
            assert await app.jobs.list() == []


async def test_a_wrong_password_is_reported_rather_than_a_host_that_is_silent_or_down(server):
    async with proxy(server.socket_path) as gone:
        gone_host = gone.dsn.split("@")[1].split("/")[0]
    dsn = f"postgresql://nobody@/postgres?host={gone_host},{server.directory}&port=5432"
    with pytest.raises(DatabaseUnavailable, match='role "nobody" does not exist'):
        await ask(dsn)


@pytest.mark.slow
async def test_the_systems_authorities_and_channel_binding_check_the_certificate(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with throwaway(port=port) as server:
        certificate, key = server.data_directory / "server.crt", server.data_directory / "server.key"
        command = "openssl req -x509 -nodes -newkey rsa:2048 -days 1 -addext subjectAltName=IP:127.0.0.1"
        arguments = [
            *command.split(),
            "-subj=/CN=test",
            "-out",
            certificate,
            "-keyout",
            key,
        ]
        await asyncio.to_thread(subprocess.run, arguments, check=True, capture_output=True)
        hand_over(certificate)
        hand_over(key)
        await ask(server.dsn, "ALTER SYSTEM SET ssl = on")
        server.stop()
        server.start()
        is_encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
        system, binding = "?sslrootcert=system", "?sslmode=require&channel_binding=require"

        with pytest.raises(DatabaseUnavailable, match="certificate verify failed"):
            await ask(server.tcp_dsn + system)
        with pytest.raises(DatabaseUnavailable, match=r"certificate verify failed.*channel_binding"):
            await ask(server.tcp_dsn + binding)
        assert await ask(f"{server.tcp_dsn}{binding}&sslrootcert={certificate}", is_encrypted)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await ask(server.tcp_dsn + system, is_encrypted)
        assert await ask(server.tcp_dsn + binding, is_encrypted)

        async with (
            asyncpg.create_pool(server.tcp_dsn, ssl=True) as pool,
            Queuety(pool=pool) as app,
        ):
            assert (await app.db.session.dedicated.fetch(is_encrypted))[0]["ssl"]
