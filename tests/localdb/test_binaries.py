import pytest

from queuety_async.errors import DatabaseUnavailable
from queuety_async.localdb import binaries
from queuety_async.localdb.binaries import find_binaries


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts programs that only tell their version on a machine that has no others."""
    monkeypatch.delenv("QUEUETY_PG_BIN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(binaries, "PACKAGED_PLACES", (f"{tmp_path}/packaged/*",))

    def install(place, version, programs=binaries.SERVER_PROGRAMS):
        directory = tmp_path / place
        directory.mkdir(parents=True)
        for program in programs:
            (directory / program).write_text(f"#!/bin/sh\necho '{program} (PostgreSQL) {version}'\n")
            (directory / program).chmod(0o755)
        return directory

    return install


def test_the_newest_server_is_chosen_unless_the_data_needs_another(install):
    on_path = install("path", "15.4")
    install("packaged/9", "9.6.24")
    newest = install("packaged/17", "17beta1")
    assert find_binaries() == newest
    assert find_binaries(15) == on_path
    with pytest.raises(DatabaseUnavailable, match="PostgreSQL 16, which made this data"):
        find_binaries(16)


def test_clients_and_old_servers_do_not_count(install):
    install("path", "17.2", programs=["psql", "pg_dump"])
    install("packaged/13", "13.9")
    with pytest.raises(DatabaseUnavailable, match=r"PostgreSQL 14\+.* install postgresql"):
        find_binaries()


def test_the_override_wins_and_is_never_passed_over(install, monkeypatch):
    install("packaged/17", "17.2")
    chosen = install("chosen", "14.1")
    monkeypatch.setenv("QUEUETY_PG_BIN", f"{chosen}\n")
    assert find_binaries() == chosen
    monkeypatch.setenv("QUEUETY_PG_BIN", str(chosen / "missing"))
    with pytest.raises(DatabaseUnavailable, match=r"QUEUETY_PG_BIN is .*missing"):
        find_binaries()
