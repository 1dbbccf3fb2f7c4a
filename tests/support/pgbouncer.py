"""The system's PgBouncer, in transaction mode by default, in front of a local server."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from queuety_async.localdb.account import hand_over, server_process

PORT = 6432  # it only names the socket


@dataclass(frozen=True)
class PgBouncer:
    dsn: str
    socket_path: Path


@contextmanager
def pgbouncer(server, database="postgres", *, pool_size=10, mode="transaction", user="postgres"):
    """A pooler at its least forgiving: it rotates server connections and tracks no prepared statements."""
    program = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    assert program, "PgBouncer is not installed. scripts/test installs it."
    with tempfile.TemporaryDirectory(prefix="queuety-pgbouncer-", dir="/tmp") as name:
        directory = Path(name)
        (directory / "users").write_text(f'"{user}" ""\n')
        (directory / "config").write_text(_config(program, server, directory, pool_size, mode))
        log = directory / "log"
        with log.open("w") as output:
            for path in (*directory.iterdir(), directory):
                hand_over(path)
            # In our own session, so that whatever ends the test run's process group ends it too.
            options = {**server_process(), "start_new_session": False}
            process = subprocess.Popen([program, "config"], cwd=directory, stderr=output, **options)
        try:
            while "process up" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.01)
            dsn = f"postgresql://{user}@/{database}?host={directory}&port={PORT}"
            yield PgBouncer(dsn, directory / f".s.PGSQL.{PORT}")
        finally:
            process.kill()
            process.wait()


def _config(program, server, directory, pool_size, mode):
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
    version = tuple(map(int, re.search(r"(\d+)\.(\d+)", banner).groups()))
    return f"""\
[databases]
* = host={server.directory} port={server.socket_path.suffix[1:]}

[pgbouncer]
unix_socket_dir = {directory}
listen_port = {PORT}
auth_type = trust
auth_file = users
pool_mode = {mode}
default_pool_size = {pool_size}
max_client_conn = 300
server_round_robin = 1
server_login_retry = 1
{"max_prepared_statements = 0" if version >= (1, 21) else ""}
"""
