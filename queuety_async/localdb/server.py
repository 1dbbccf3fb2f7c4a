"""Create, start and stop one private server."""

import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from queuety_async.errors import DatabaseUnavailable
from queuety_async.localdb.account import hand_over, refuse_foreign, server_account, server_process
from queuety_async.localdb.binaries import find_binaries

DEFAULT_PORT = 5432  # Without a TCP listener, it only names the socket.
DEFAULT_SETTINGS = {"max_connections": "300"}
LONGEST_SOCKET_PATH = 103  # This is the limit of macOS. Linux allows 107.
WAIT_SECONDS = 300  # Recovery after a crash can take longer than the minute that pg_ctl allows.
COMPLAINT = re.compile(r"(?:FATAL|PANIC|error): +(.+)|LOG: +((?:could not bind|invalid|unrecognized) .+)")


class LocalPostgres:
    """A server whose data, log and socket are in `directory`, which only its owner can enter.

    It listens on that socket alone, unless `port` adds 127.0.0.1, behind a generated password.
    `settings` are PostgreSQL's own, and `environment` adds variables for its programs. `temporary` skips
    flushing the new cluster's files to disk.
    """

    def __init__(
        self,
        directory: Path,
        *,
        settings: Mapping[str, str] | None = None,
        port: int | None = None,
        environment: Mapping[str, str] | None = None,
        temporary: bool = False,
    ) -> None:
        self.directory = directory.absolute()
        self.data_directory = self.directory / "data"
        self.log_path = self.directory / "server.log"
        self.socket_path = self.directory / f".s.PGSQL.{port or DEFAULT_PORT}"
        self._password_path = self.directory / "password"
        self._settings = dict(settings or {})
        self._environment = dict(environment or {})
        self._port = port
        self._temporary = temporary

    @property
    def dsn(self) -> str:
        # The port is spelled out, or a client would take PGPORT and look for another socket.
        host = quote(os.fsencode(self.directory))
        return f"postgresql://postgres@/postgres?host={host}&port={self._port or DEFAULT_PORT}"

    @property
    def tcp_dsn(self) -> str:
        """The DSN over 127.0.0.1, password included."""
        if not self._port or not self._password_path.exists():
            raise DatabaseUnavailable("This server has no TCP address. Give it a port, and start it.")
        return f"postgresql://postgres:{self._password_path.read_text()}@127.0.0.1:{self._port}/postgres"

    @property
    def is_running(self) -> bool:
        # `pg_ctl status` can't be trusted: after a reboot, the pid file may name some other process.
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(self.socket_path))
            except OSError:
                return False
        return True

    @property
    def binaries(self) -> Path:
        """The directory of this server's programs: those of the version that made its data."""
        version = self.data_directory / "PG_VERSION"
        return find_binaries(int(version.read_text()) if version.exists() else None)

    def start(self) -> None:
        """Create the cluster if there is none, and return once it takes connections."""
        if len(os.fsencode(self.socket_path)) > LONGEST_SOCKET_PATH:
            raise DatabaseUnavailable(f"{self.directory} is too long for a socket. Choose a shorter path.")
        with self._locked():
            if not self.data_directory.exists():
                self._create_cluster()
            self.directory.chmod(0o700)
            if not self.is_running:
                self._launch()

    def stop(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        """Stop the server if it runs, and keep its data. `immediate` is a crash: the next start recovers."""
        if not self.is_running:
            return
        with self._locked():
            if self.is_running:
                self._run("pg_ctl", "stop", f"--mode={mode}", f"--timeout={WAIT_SECONDS}")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl  # Windows lacks it, and must be able to import this module.

        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            refuse_foreign(self.directory)
            lock = os.open(self.directory, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
            finally:
                os.close(lock)
        except OSError as error:
            raise DatabaseUnavailable(
                f"Can't run PostgreSQL in {self.directory}: {error}. Check that path and its permissions."
            ) from error

    def _create_cluster(self) -> None:
        # It is built under another name, so that an interrupted initdb doesn't leave half a cluster.
        unfinished = self.directory / "data.new"
        if set(self.directory.iterdir()) - {unfinished, self._password_path, self.log_path}:
            raise DatabaseUnavailable(f"{self.directory} holds other files. Choose an empty directory.")
        self.directory.chmod(0o700)
        hand_over(self.directory)
        shutil.rmtree(unfinished, ignore_errors=True)
        self._password_path.unlink(missing_ok=True)
        with self._password_path.open("x") as file:
            file.write(secrets.token_hex(24))
        hand_over(self._password_path)
        self._run(
            "initdb",
            f"--pgdata={unfinished}",
            "--username=postgres",
            f"--pwfile={self._password_path}",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C",
            *(["--no-sync"] if self._temporary else []),
        )
        unfinished.rename(self.data_directory)

    def _launch(self) -> None:
        settings = {
            **DEFAULT_SETTINGS,
            **self._settings,
            "listen_addresses": "127.0.0.1" if self._port else "",
            "port": str(self._port or DEFAULT_PORT),
            "unix_socket_directories": '"{}"'.format(str(self.directory).replace('"', '""')),
        }
        options = shlex.join(f"--{name}={value}" for name, value in settings.items())
        self._run(
            "pg_ctl", "start", f"--log={self.log_path.name}", f"--timeout={WAIT_SECONDS}", "-o", options
        )

    def _run(self, program: str, *arguments: str) -> None:
        logged = self.log_path.stat().st_size if self.log_path.exists() else 0
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        environment |= self._environment
        with subprocess.Popen(
            [self.binaries / program, *arguments],
            cwd=self.directory,
            env={**environment, "PGDATA": str(self.data_directory), "LC_ALL": "C", "TZ": "UTC"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **server_process(),
        ) as process:
            try:
                output = process.communicate()[0]
            except KeyboardInterrupt:
                # Let the program finish, or the clean-up would race with a server that is starting.
                process.communicate()
                raise
        if process.returncode != 0:
            log = self.log_path.read_bytes()[logged:] if self.log_path.exists() else b""
            raise DatabaseUnavailable(self._explain(program, (log + output).decode(errors="replace")))

    def _explain(self, program: str, output: str) -> str:
        complaint = COMPLAINT.search(output)
        cause = (complaint[1] or complaint[2]) if complaint else " ".join(output.split())
        message = f"PostgreSQL's {program} failed in {self.directory}: {cause.rstrip('.')}."
        if "Permission denied" in cause and (account := server_account()):
            return (
                f"{message} It runs as {account.pw_name}, not root: choose a place that this user can reach."
            )
        return message
