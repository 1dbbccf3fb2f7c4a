"""The two local servers: one for the length of a block, and one that keeps its data."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from queuety_async.localdb.account import hand_over, server_process
from queuety_async.localdb.binaries import find_binaries
from queuety_async.localdb.server import LocalPostgres
from queuety_async.values.platform import require_unix

# This shell stops and removes the server when it reads a line, or when its input closes. The input closes
# however this process dies, so not even SIGKILL leaves a server behind.
CLEANER = 'read -r _; "$1" stop --pgdata="$2/data" --mode=immediate; rm -rf "$2"'


@contextmanager
def throwaway(
    settings: Mapping[str, str] | None = None,
    port: int | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[LocalPostgres]:
    """A started server, stopped and removed when the block ends or this process dies."""
    require_unix("A throwaway PostgreSQL")
    pg_ctl = find_binaries() / "pg_ctl"
    # TMPDIR may be too long for a socket's path, or closed to the account that stands in for root.
    directory = Path(tempfile.mkdtemp(prefix="queuety-", dir="/tmp"))
    hand_over(directory)
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", CLEANER, "queuety-cleaner", pg_ctl, directory],
        cwd="/",
        env={"PATH": os.defpath},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **server_process(),
    )
    try:
        server = LocalPostgres(
            directory, settings=settings, port=port, environment=environment, temporary=True
        )
        server.start()
        yield server
    finally:
        cleaner.communicate(b"\n")


def development() -> LocalPostgres:
    """This user's lasting server, not yet started. `QUEUETY_DB_DIR` moves it."""
    require_unix("The development database")
    if chosen := os.environ.get("QUEUETY_DB_DIR", "").strip():
        return LocalPostgres(Path(chosen).expanduser())
    # Neither place is one where another user can create files. Root's home is closed to the server.
    if os.geteuid() == 0:
        return LocalPostgres(Path("/var/lib/queuety-db"))
    data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return LocalPostgres(Path(data_home, "queuety", "db"))
