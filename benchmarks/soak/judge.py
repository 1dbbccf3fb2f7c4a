"""Hold the ledger and the database against what was promised. Each finding is a broken guarantee."""

import json
import statistics
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import asyncpg

from benchmarks.soak import app as soak
from benchmarks.soak.account import Account
from benchmarks.soak.load import EVENTS, Load

ORDER_STEPS = 6
MEMORY_SLACK = 8 << 20
JOBS = """
SELECT id, name, status, (payload ->> 'key')::integer, result::text FROM queuety.job_status
WHERE workflow_id IS NULL AND name <> 'beat'
"""
RUNS = """
SELECT id, name, status, error, state::text, transitions, spend, cost_units FROM queuety.workflow_status
UNION ALL
SELECT id, name, status, error, state::text, transitions, spend, cost_units FROM queuety.machine_status
"""
BEATS = "SELECT id, date_part('epoch', created_at) FROM queuety.job_status WHERE name = 'beat' ORDER BY 2"
LEFTOVERS = {
    "jobs that hold units": "SELECT count(*) FROM queuety.job_status WHERE status = 'processing'",
    "reservations": "SELECT count(*) FROM queuety.live_reservations",
    "undelivered effects on runs": "SELECT count(*) FROM queuety.inbox",
    "workers": "SELECT count(*) FROM queuety.workers",
    "connections": "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'queuety'",
}


class Judge:
    def __init__(self, load: Load, account: Account, admin: asyncpg.Connection) -> None:
        self.findings: dict[str, list[object]] = defaultdict(list)
        self.figures: dict[str, str] = {}
        self._load = load
        self._account = account
        self._admin = admin
        self._effects: Counter[str] = Counter()

    async def hear_all(self, veteran: int) -> None:
        for error in self._load.surprises:
            self.findings["a caller got an error other than DatabaseUnavailable"].append(error)
        await self._jobs()
        await self._runs()
        await self._transactions()
        await self._schedule()
        self._budgets()
        self._rate()
        self._vitals(veteran)
        for name, sql in LEFTOVERS.items():
            count = await self._admin.fetchval(sql)
            self._expect(not count, f"leaked {name}", count)

    def _expect(self, holds: object, finding: str, witness: object) -> None:
        if not holds:
            self.findings[finding].append(witness)

    async def _jobs(self) -> None:
        load, account = self._load, self._account
        stored = [0] * len(load.kinds)
        async with self._admin.transaction():
            async for id, name, status, key, result in self._admin.cursor(JOBS, prefetch=10_000):
                self._expect(not stored[key], "a dispatch made two jobs", key)
                stored[key] = id
                if status != ("buried" if name == "doomed" else "completed"):
                    self.findings["a job ended wrongly, or never"].append((id, name, status))
                elif account.job_of_key[key] != id:
                    self.findings["a job ended without its handler having run"].append(id)
                elif result and int(result) < account.last_attempt[key]:
                    self.findings["the result of a superseded attempt was stored"].append(id)
                if name == "pay" and status == "completed":
                    self._effects[f"pay:{key}"] = 1
        for key, id in enumerate(load.job_ids):
            self._expect(id in (0, stored[key]), "a dispatch that returned was lost", id)
        self._expect(not account.doubled_keys, "a dispatch ran as two jobs", len(account.doubled_keys))
        self.figures["Jobs dispatched, beside steps"] = f"{len(stored) - stored.count(0):,}"
        self.figures["Handlers that ran again"] = f"{account.repeats:,}"

    async def _runs(self) -> None:
        runs = {run["id"]: run for run in await self._admin.fetch(RUNS)}
        for id, (kind, key) in self._load.runs.items():
            run = runs.get(id)
            is_right = run and getattr(self, f"_is_right_{kind}")(run, json.loads(run["state"]), key)
            self._expect(is_right, f"a run of {kind} ended wrongly, or never", run and tuple(run)[:4])
        expected = Counter(kind for kind, _ in self._load.runs.values())
        expected["part"] = expected["order"] * soak.CHILDREN
        found = Counter(run["name"] for run in runs.values())
        self._expect(found == expected, "runs were lost or doubled", (found, expected))
        self.figures["Runs and machines"] = f"{len(runs):,}"

    def _is_right_order(self, run: Any, state: Any, key: int) -> bool:
        self._effects.update([f"reserve:{key}", *(f"pack:{key}:{n}" for n in range(soak.CHILDREN))])
        return (
            (run["status"], run["transitions"]) == ("completed", ORDER_STEPS)
            and run["cost_units"] == 2 + 2 * soak.BRANCHES
            and (state["trail"], state["approval"]) == (["reserve", "ship"], {"of": key})
            and [branch["output"] for branch in state["quotes"]["results"]]
            == [{"square": n * n} for n in range(soak.BRANCHES)]
            and [state["packs"][str(id)]["packed"] for id in state["part_ids"]] == list(range(soak.CHILDREN))
        )

    def _is_right_spender(self, run: Any, state: Any, key: int) -> bool:
        is_within = self._account.charged[key] <= run["spend"] <= soak.MAX_SPEND
        return is_within and run["status"] == "failed" and "max_spend" in run["error"]

    def _is_right_wanderer(self, run: Any, state: Any, key: int) -> bool:
        laps = self._account.wandered[key]
        return (
            run["status"] == "failed"
            and "max_cost_units" in run["error"]
            and sum(laps.values()) == run["cost_units"] <= soak.MAX_COST_UNITS
            and len(laps) == len(state["trail"]) == run["transitions"] == soak.MAX_COST_UNITS // 2
        )

    def _is_right_counter(self, run: Any, state: Any, key: int) -> bool:
        return (run["status"], state["count"]) == ("completed", EVENTS)

    async def _transactions(self) -> None:
        written = Counter(name for (name,) in await self._admin.fetch("SELECT name FROM effects"))
        for name in written - self._effects:
            self.findings["a transaction's write was doubled, or outlived its rollback"].append(name)
        for name in self._effects - written:
            self.findings["a transaction's write was lost"].append(name)
        self.figures["Writes through transaction()"] = f"{written.total():,}"

    async def _schedule(self) -> None:
        times = [at for _, at in await self._admin.fetch(BEATS)]
        self._expect(self._account.beats, "the schedule never fired", 0)
        # Late ticks may crowd together, but no stretch of time holds more than two beyond its share.
        surplus = 0.0
        for earlier, later in pairwise(times):
            surplus = max(0.0, surplus + 1 - (later - earlier) / soak.BEAT)
            self._expect(surplus <= 2, "ticks fired twice", later)

    def _budgets(self) -> None:
        peaks = dict.fromkeys(soak.BUDGETS, 0)
        for scope, spans in self._account.spans.items():
            kind, in_use = scope.partition(":")[0], 0
            edges = (edge for start, end, units in spans for edge in ((start, units), (end, -units)))
            for at, change in sorted(edges):
                in_use += change
                peaks[kind] = max(peaks[kind], in_use)
                self._expect(change < 0 or in_use <= soak.BUDGETS[kind], "over budget", (scope, in_use, at))
        for kind, peak in peaks.items():
            self.figures[f"Most in use: {kind}"] = f"{peak} of {soak.BUDGETS[kind]}"

    def _rate(self) -> None:
        times = sorted(at for at, _ in self._account.admissions)
        for first, one_too_many in zip(times, times[soak.RATE_UNITS :], strict=False):
            self._expect(one_too_many - first > soak.RATE_SECONDS - 1e-5, "over the rate", first)
        self.figures["Starts under the rate"] = f"{len(times):,}"

    def _vitals(self, veteran: int) -> None:
        """The first quarter is for warming up."""
        samples = self._account.vitals[veteran]
        quarter = max(1, len(samples) // 4)
        early, late = samples[quarter : 2 * quarter], samples[-quarter:]
        before, after = (statistics.median(sample.rss for sample in part) for part in (early, late))
        self._expect(after <= before + MEMORY_SLACK, "a worker's memory grew", (before, after))
        for reading, slack in (("tasks", 5), ("descriptors", 20)):
            first, last = (min(getattr(sample, reading) for sample in part) for part in (samples[1:], late))
            self._expect(last <= first + slack, f"a worker leaked {reading}", (first, last))
        self.figures["Oldest worker's memory"] = f"{before / 2**20:.0f} MiB, then {after / 2**20:.0f} MiB"
