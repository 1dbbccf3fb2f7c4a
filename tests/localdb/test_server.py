import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import pytest

from queuety_async.errors import DatabaseUnavailable
from queuety_async.localdb import LocalPostgres, development, throwaway

only_as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

OWNER = """
import signal, sys
from queuety_async.localdb import throwaway

signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
with throwaway() as server:
    print(server.directory, flush=True)
    sys.stdin.read()
"""


def psql(server, statement):
    command = [server.binaries / "psql", "-XAtq", server.dsn, "-c", statement]
    environment = {**os.environ, "PGPORT": "1"}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.strip()


@pytest.fixture(scope="module")
def server():
    with throwaway({"cluster_name": "it's $HOME"}) as server:
        yield server


@pytest.fixture
def place():
    """A short path that the account standing in for root can reach, unlike `tmp_path`."""
    directory = Path(tempfile.mkdtemp(dir="/tmp"))
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)


async def test_it_is_durable_utf8_with_room_for_parallel_tests(server):
    connection = await asyncpg.connect(server.dsn)
    settings = dict(await connection.fetch("SELECT name, setting FROM pg_settings"))
    await connection.close()
    assert (settings["fsync"], settings["synchronous_commit"]) == ("on", "on")
    assert (settings["server_encoding"], settings["max_connections"]) == ("UTF8", "300")
    assert psql(server, "SELECT datcollate FROM pg_database WHERE datname = 'postgres'") == "C"


def test_settings_reach_the_server_as_they_were_written(server):
    assert psql(server, "SHOW cluster_name") == "it's $HOME"


def test_only_its_owner_can_reach_it(server):
    assert psql(server, "SHOW listen_addresses") == ""
    assert server.socket_path.is_socket()
    assert server.socket_path.parent.stat().st_mode & 0o777 == 0o700
    assert server.socket_path.stat().st_uid != 0
    with pytest.raises(DatabaseUnavailable, match="Give it a port"):
        _ = server.tcp_dsn


def test_starting_again_leaves_the_running_server_alone(server):
    started = psql(server, "SELECT pg_postmaster_start_time()")
    server.start()
    assert psql(server, "SELECT pg_postmaster_start_time()") == started


def test_a_commit_survives_a_crash(server):
    psql(server, "CREATE TABLE kept AS SELECT 42")
    server.stop("immediate")
    assert not server.is_running
    server.start()
    assert psql(server, "TABLE kept") == "42"
    assert "automatic recovery" in server.log_path.read_text()


def test_a_server_that_cannot_start_says_why_in_one_line(server):
    server.stop()
    try:
        with pytest.raises(DatabaseUnavailable, match=r'\A.*unrecognized .* "no_such_setting"\.\Z'):
            LocalPostgres(server.directory, settings={"no_such_setting": "1"}).start()
    finally:
        server.start()


async def test_a_port_needs_the_password_and_an_error_still_removes_the_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with pytest.raises(asyncpg.InvalidPasswordError), throwaway(port=port) as server:
        for dsn in (server.dsn, server.tcp_dsn):
            connection = await asyncpg.connect(dsn)
            assert await connection.fetchval("SHOW listen_addresses") == "127.0.0.1"
            await connection.close()
        await asyncpg.connect(server.tcp_dsn, password="wrong")
    assert not server.directory.exists()
    with socket.socket() as probe, pytest.raises(ConnectionRefusedError):
        probe.connect(("127.0.0.1", port))


def test_ctrl_c_spares_a_throwaway_and_its_owners_death_removes_it():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], start_new_session=True, **pipes) as owner:
        server = LocalPostgres(Path(owner.stdout.readline().strip()))
        os.killpg(owner.pid, signal.SIGINT)
        assert owner.stdout.readline() == "interrupted\n"
        assert psql(server, "SELECT 1") == "1"
        owner.kill()
    while server.directory.exists():
        time.sleep(0.02)
    assert not server.is_running


async def test_the_development_server_starts_once_and_keeps_its_data(place, monkeypatch):
    monkeypatch.setenv("QUEUETY_DB_DIR", f"{place}/Zoë's $db & co\n")
    development().stop()
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(LocalPostgres.start, [development(), development()]))
        psql(development(), "CREATE TABLE kept AS SELECT 42")
        development().stop()
        assert not development().is_running
        development().start()
        connection = await asyncpg.connect(development().dsn)
        assert await connection.fetchval("TABLE kept") == 42
        await connection.close()
    finally:
        development().stop()


def test_an_ordinary_users_development_server_is_in_their_data_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("QUEUETY_DB_DIR", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert development().directory == tmp_path / "queuety" / "db"


def test_a_planted_link_is_refused(place):
    (place / "target").mkdir()
    (place / "db").symlink_to("target")
    with pytest.raises(DatabaseUnavailable, match="is a link"):
        LocalPostgres(place / "db").start()
    assert not any((place / "target").iterdir())


@only_as_root
def test_another_users_directory_is_refused(place):
    os.chown(place, 54321, 54321)
    with pytest.raises(DatabaseUnavailable, match="belongs to another user"):
        LocalPostgres(place).start()


@only_as_root
def test_a_place_that_only_root_can_reach_is_explained(place):
    place.chmod(0o700)
    with pytest.raises(DatabaseUnavailable, match="not root: choose a place"):
        LocalPostgres(place / "db").start()


def test_a_directory_with_other_files_is_left_as_it_was(place):
    (place / "notes.txt").touch()
    with pytest.raises(DatabaseUnavailable, match="holds other files"):
        LocalPostgres(place).start()
    assert (place.stat().st_uid, place.stat().st_mode & 0o777) == (os.geteuid(), 0o755)


def test_a_path_too_long_for_a_socket_is_refused(place):
    with pytest.raises(DatabaseUnavailable, match="shorter path"):
        LocalPostgres(place / ("x" * 100)).start()
