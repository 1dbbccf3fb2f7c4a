"""The faults, each on a seeded timetable. The first worker is never ended, so that a leak can show."""

import asyncio
import itertools
import random
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

import asyncpg

from benchmarks.harness.server import connected
from benchmarks.soak.app import NEW_VERSION, OLD_VERSION
from benchmarks.soak.cluster import Cluster
from benchmarks.soak.fleet import LEASE, Fleet, Process

DOWN = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError)
TIME_TO_NOTICE = 0.5
"""For a process that thaws to see that its lease is gone."""
LEASE_LEFT = """
SELECT CASE WHEN holds_permits THEN 'permit' ELSE 'job' END,
    date_part('epoch', max(lease_until) - clock_timestamp())
FROM queuety.workers WHERE pid = $1 GROUP BY holds_permits
"""
BACKENDS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'queuety' ORDER BY pid"


class Chaos:
    def __init__(self, seed: int, cluster: Cluster, fleet: Fleet) -> None:
        self.done: Counter[str] = Counter()
        self._seed = seed
        self._cluster = cluster
        self._fleet = fleet
        self._server_fault = asyncio.Lock()
        """Crashes, failovers and steps of the clock come one at a time, but beside all other faults."""
        self._versions = itertools.cycle([OLD_VERSION, NEW_VERSION])
        self._hours = itertools.count(1)

    async def run(self, seconds: float) -> Counter[str]:
        timetable = {
            "kills": (self._kill, 7.5),
            "restarts": (self._restart, 30),
            "freezes": (self._freeze, 12),
            "cut connections": (self._cut, 6),
            "database crashes": (self._crash, min(90, seconds)),
            "failovers to a replica that had caught up": (self._switch_over, min(180, seconds)),
            "failovers to a replica that lagged": (self._fail_over, min(120, seconds)),
            "steps of the clock": (self._step_clock, min(30, seconds / 3)),
            "rolling deploys": (self._deploy, min(45, seconds / 2)),
        }
        async with asyncio.TaskGroup() as tasks:
            for name, (fault, every) in timetable.items():
                tasks.create_task(self._repeat(name, fault, every, seconds))
        return self.done

    async def _repeat(
        self, name: str, fault: Callable[[random.Random], Awaitable[int]], every: float, seconds: float
    ) -> None:
        """Once in each period. One that comes late is still made, so a busy machine gets as many."""
        chance, began = random.Random(f"{self._seed} {name}"), time.monotonic()
        for period in range(int(seconds / every)):
            await asyncio.sleep(began + (period + chance.uniform(0.1, 0.9)) * every - time.monotonic())
            made = await fault(chance)
            self.done[name] += made

    async def _victim(self, chance: random.Random, first: int) -> Process | None:
        """One that is at work: to end a process that is still starting would prove nothing."""
        draw = chance.random()
        for _ in range(100):
            members = self._fleet.members[first:]
            if busy := [
                one for one in members if one.pid not in self._fleet.frozen and self._fleet.is_working(one)
            ]:
                return busy[int(draw * len(busy))]
            await asyncio.sleep(0.1)
        return None

    async def _end(self, chance: random.Random, number: signal.Signals) -> int:
        if victim := await self._victim(chance, 1):
            self._fleet.end(victim, number)
        return victim is not None

    async def _kill(self, chance: random.Random) -> int:
        return await self._end(chance, signal.SIGKILL)

    async def _restart(self, chance: random.Random) -> int:
        return await self._end(chance, signal.SIGTERM)

    async def _freeze(self, chance: random.Random) -> int:
        length = chance.choice([LEASE / 3, LEASE + 2, LEASE + 3])
        if not (victim := await self._victim(chance, 0)):
            return 0
        self._fleet.frozen.add(victim.pid)
        victim.send_signal(signal.SIGSTOP)
        lease_ends = dict.fromkeys(["job", "permit"], time.time())
        try:
            with suppress(*DOWN):
                async with connected(self._cluster.admin_dsn) as admin:
                    # Just after a step of the clock, a lease can seem to have any length.
                    for holder, left in await admin.fetch(LEASE_LEFT, victim.pid):
                        lease_ends[holder] += left if 0 < left <= LEASE else 0
            await asyncio.sleep(length)
        finally:
            victim.send_signal(signal.SIGCONT)
            self._fleet.frozen.remove(victim.pid)
        for holder, lease_end in lease_ends.items():
            if lease_end < (noticed := time.time() + TIME_TO_NOTICE):
                self._fleet.lapses[victim.pid, holder].append((lease_end, noticed))
        return 1

    async def _cut(self, chance: random.Random) -> int:
        draws, cut = [chance.random() for _ in range(3)], 0
        with suppress(*DOWN):
            async with connected(self._cluster.admin_dsn) as admin:
                backends = await admin.fetch(BACKENDS)
                for (pid,) in {backends[int(draw * len(backends))] for draw in draws if backends}:
                    cut += await admin.fetchval("SELECT pg_terminate_backend($1)", pid)
        return cut

    async def _crash(self, chance: random.Random) -> int:
        async with self._server_fault:
            await asyncio.to_thread(self._cluster.primary.stop, "immediate")
            await asyncio.sleep(chance.choice([0, 1, LEASE + 1]))
            await asyncio.to_thread(self._cluster.primary.start)
        return 1

    async def _switch_over(self, _: random.Random) -> int:
        async with self._server_fault:
            await self._cluster.fail_over(lag=0)
        return 1

    async def _fail_over(self, chance: random.Random) -> int:
        async with self._server_fault:
            await self._cluster.fail_over(lag=chance.choice([0.3, 1, LEASE + 1]))
        return 1

    async def _step_clock(self, _: random.Random) -> int:
        """To one hour ahead, two behind, three ahead and so on, so that no time is ever shown twice."""
        async with self._server_fault:
            hours = next(self._hours)
            self._cluster.set_clock(3600 * (hours if hours % 2 else -hours))
        return 1

    async def _deploy(self, _: random.Random) -> int:
        await self._fleet.deploy(next(self._versions))
        return 1
