"""A real streaming replica of a local server."""

import shutil
from contextlib import asynccontextmanager

import anyio
import asyncpg

from queuety_async.localdb import throwaway
from queuety_async.localdb.account import server_process
from tests.support.waiting import eventually


@asynccontextmanager
async def replica_of(primary):
    with throwaway(settings={"fsync": "off"}) as server:
        server.stop("immediate")
        shutil.rmtree(server.data_directory)
        command = [
            primary.binaries / "pg_basebackup",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ]
        command += [f"--dbname={primary.dsn}", f"--pgdata={server.data_directory}"]
        await anyio.run_process(command, cwd="/", **server_process())
        server.start()
        yield Replica(primary, server)


class Replica:
    def __init__(self, primary, server):
        self.primary = primary
        self.server = server
        self.dsn = server.dsn

    async def catch_up(self):
        position = await _value(self.primary, "SELECT pg_current_wal_lsn()::text")
        await eventually(lambda: _value(self.server, f"SELECT pg_last_wal_replay_lsn() >= '{position}'"))

    async def fall_behind(self):
        """From now on it receives nothing."""
        await _value(self.server, "ALTER SYSTEM SET primary_conninfo = ''")
        await _value(self.server, "SELECT pg_reload_conf()")
        await eventually(lambda: _value(self.server, "SELECT count(*) = 0 FROM pg_stat_wal_receiver"))

    async def promote(self):
        assert await _value(self.server, "SELECT pg_promote()")


async def _value(server, sql):
    connection = await asyncpg.connect(server.dsn)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()
