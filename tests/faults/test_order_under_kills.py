"""`ordered_by` on several worker processes, judged by what the handlers themselves wrote down."""

import random
from collections import defaultdict
from functools import partial

import pytest

from tests.faults import ordered_app
from tests.support.waiting import eventually
from tests.support.workers import worker_processes

KEYS, ROUNDS = 1000, 8
BUSIEST = "SELECT pid FROM worker_status WHERE pid = ANY ($1) AND running > 0 ORDER BY running DESC"


@pytest.fixture
def queuety_app():
    return ordered_app.app


@pytest.mark.slow
async def test_a_thousand_keys_keep_their_order_through_retries_and_kills(env, conn):
    chance = random.Random(1)
    killed_at = {}
    async with worker_processes(env.dsn, env.schema, module="tests.faults.ordered_app") as workers:
        alive = [await workers.start("--lease", 2) for _ in range(4)]
        for number in range(ROUNDS):
            await env.app.jobs.dispatch_many(
                ordered_app.apply.options(priority=chance.choice(["low", "urgent"])).bind(key, number)
                for key in range(KEYS)
            )
            if number % 2:
                pid = await eventually(partial(conn.fetchval, BUSIEST, [each.pid for each in alive]), 30)
                [victim] = [each for each in alive if each.pid == pid]
                await victim.kill()
                workers.ledger.note("killed", victim=pid)
                alive = [each for each in alive if each is not victim] + [await workers.start("--lease", 2)]
        await eventually(lambda: conn.fetchval("SELECT NOT EXISTS (SELECT FROM jobs)"), 90)
        entries = workers.ledger.entries()

    running, ended, interrupted = {}, defaultdict(list), 0
    for entry in entries:
        if entry.event == "killed":
            killed_at[entry.victim] = entry.at
        elif entry.event == "started":
            if entry.key in running:
                assert running[entry.key] in killed_at, f"two jobs of key {entry.key} ran at once"
                interrupted += 1
            running[entry.key] = entry.pid
            last = ended[entry.key][-1] if ended[entry.key] else -1
            # A job runs again if its worker was killed between its end and the commit of that.
            assert entry.number in (last, last + 1), f"key {entry.key} ran {entry.number} after {last}"
        elif entry.event in ("ended", "failed"):
            del running[entry.key]
            if entry.event == "ended":
                ended[entry.key].append(entry.number)
    assert all(set(ended[key]) == set(range(ROUNDS)) for key in range(KEYS))
    assert interrupted and any(entry.event == "failed" for entry in entries)
    assert await conn.fetchval("SELECT count(*) FROM job_status WHERE status = 'completed'") == KEYS * ROUNDS
