"""A primary and its streaming replica, set up as hosted databases are, with a clock that can step."""

import asyncio
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from benchmarks.harness.clock import SteppedClock, stepped_clock
from benchmarks.harness.server import SETTINGS, connected
from benchmarks.soak.timeline import Timeline
from queuety_async.localdb import LocalPostgres, throwaway
from queuety_async.localdb.account import server_process

ROLE = "soak"
CONNECTIONS_A_PROCESS = 10
SET_UP = f"""
CREATE ROLE {ROLE} LOGIN CONNECTION LIMIT {{connections}};
ALTER ROLE {ROLE} SET statement_timeout = '1s';
GRANT CREATE ON DATABASE postgres TO {ROLE};
GRANT CREATE ON SCHEMA public TO {ROLE};
CREATE PUBLICATION everything FOR ALL TABLES;
"""
REJECTING = 1
"""The status of `pg_isready` for a server that is starting."""
HAS_RECEIVED = "SELECT pg_last_wal_receive_lsn() >= $1"


class Cluster:
    def __init__(self, primary: LocalPostgres, replica: LocalPostgres, clock: SteppedClock) -> None:
        self.primary, self.replica = primary, replica
        self.timeline = Timeline()
        self._clock = clock
        # Each address names both servers, so after every other failover its first host is the standby.
        hosts = ",".join(quote(str(server.directory)) for server in (primary, replica))
        self.dsn = f"postgresql://{ROLE}@/postgres?host={hosts}&port=5432,5432"
        self.admin_dsn = self.dsn.replace(ROLE, "postgres", 1) + "&target_session_attrs=primary"

    async def set_up(self, processes: int) -> None:
        async with connected(self.primary.dsn) as admin:
            await admin.execute(SET_UP.format(connections=CONNECTIONS_A_PROCESS * processes))
        await asyncio.to_thread(self._rebuild_replica)

    def set_clock(self, offset: float) -> None:
        self._clock.step(offset - self._clock.offset)
        self.timeline.clock_stepped(offset)

    async def fail_over(self, lag: float) -> None:
        """Promote the replica, which never receives the commits of the primary's last `lag` seconds."""
        await self._let_replica_catch_up()
        if lag:
            self.timeline.begin_loss()
            await self._let_replica_catch_up()
            async with connected(self.replica.dsn) as admin:
                await admin.execute("ALTER SYSTEM SET primary_conninfo = ''")
                await admin.execute("SELECT pg_reload_conf()")
            await asyncio.sleep(lag)
            await asyncio.to_thread(self.primary.stop, "immediate")
            self.timeline.end_loss()
        else:
            # A primary that shuts down in order first sends its replica all that it has.
            await asyncio.to_thread(self.primary.stop, "fast")
        await asyncio.sleep(1)  # For now, the only server that answers is a standby.
        async with connected(self.replica.dsn) as admin:
            await admin.execute("SELECT pg_promote(wait_seconds => 300)")
        self.primary, self.replica = self.replica, self.primary
        await asyncio.to_thread(self._rebuild_replica)

    async def _let_replica_catch_up(self) -> None:
        """Wait until it has every commit that was made before this call."""
        async with (
            asyncio.timeout(120),
            connected(self.primary.dsn) as primary,
            connected(self.replica.dsn) as replica,
        ):
            written = await primary.fetchval("SELECT pg_current_wal_flush_lsn()")
            while not await replica.fetchval(HAS_RECEIVED, written):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    def _rebuild_replica(self) -> None:
        self.replica.stop("immediate")
        shutil.rmtree(self.replica.data_directory)
        copy = [
            self.primary.binaries / "pg_basebackup",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ]
        where = [f"--host={self.primary.directory}", "--port=5432", f"--pgdata={self.replica.data_directory}"]
        subprocess.run([*copy, *where, "--username=postgres"], check=True, cwd="/", **server_process())
        self.replica.start()
        # A standby counts as started before it has replayed enough to take connections.
        is_ready = [
            self.replica.binaries / "pg_isready",
            "--quiet",
            f"--host={self.replica.directory}",
            "--port=5432",
        ]
        while subprocess.run(is_ready, check=False).returncode == REJECTING:
            time.sleep(0.1)


@contextmanager
def cluster() -> Iterator[Cluster]:
    settings = {**SETTINGS, "wal_level": "logical", "wal_keep_size": "1GB"}
    with (
        stepped_clock() as clock,
        throwaway(settings, environment=clock.environment) as primary,
        throwaway(settings, environment=clock.environment) as replica,
    ):
        yield Cluster(primary, replica, clock)
