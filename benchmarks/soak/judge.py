"""Hold the journal and the database against what was promised. Each finding is a broken guarantee."""

import json
import statistics
import time
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import asyncpg

from benchmarks.soak import app as soak
from benchmarks.soak.evidence import Evidence
from benchmarks.soak.load import EDITS, EVENTS, Load

ORDER_STEPS = 6
LONGEST_PAUSE = 60
"""Several outages in a row take less than this."""
MEMORY_SLACK = 8 << 20
JOBS = """
SELECT id, name, status, coalesce(payload ->> 'key', payload ->> 'keys')::integer, result::text
FROM queuety.job_status WHERE workflow_id IS NULL AND name NOT IN ('beat', 'reindex', '(permit)')
"""
REINDEXINGS = "SELECT id, status FROM queuety.job_status WHERE name = 'reindex'"
RUNS = """
SELECT id, name, status, error, state::text, transitions, spend, cost_units FROM queuety.workflow_status
UNION ALL
SELECT id, name, status, error, state::text, transitions, spend, cost_units FROM queuety.machine_status
"""
BEATS = "SELECT date_part('epoch', created_at) FROM queuety.job_status WHERE name = 'beat'"
LEDGER = """
SELECT labels ->> 'receipt', amount, is_settled FROM queuety.spend_ledger WHERE account LIKE 'payer:%'
"""
BALANCES = """
SELECT account, charged, spent FROM (
    SELECT account, sum(amount) AS charged FROM queuety.spend_ledger
    WHERE account IS NOT NULL GROUP BY account
) AS ledger LEFT JOIN queuety.account_status USING (account)
"""
LEFTOVERS = {
    "jobs that hold units": "SELECT count(*) FROM queuety.job_status WHERE status = 'processing'",
    "reservations": "SELECT count(*) FROM queuety.reservations JOIN queuety.jobs ON jobs.id = job_id",
    "undelivered effects on runs": "SELECT count(*) FROM queuety.inbox",
    "permits": "SELECT count(*) FROM queuety.jobs WHERE handler = '(permit)'",
    "order keys": """SELECT count(*) FROM queuety.order_keys
        WHERE key NOT IN (SELECT key FROM queuety.keys_to_pass)""",
    "workers": "SELECT count(*) FROM queuety.workers",
    "connections": "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'queuety'",
}


class Judge:
    def __init__(self, load: Load, evidence: Evidence, admin: asyncpg.Connection) -> None:
        self.findings: dict[str, list[object]] = defaultdict(list)
        self.figures: dict[str, str] = {}
        self._load = load
        self._evidence = evidence
        self._admin = admin
        self._effects: Counter[str] = Counter()
        self._completing_attempts: dict[int, int] = {}

    async def judge_all(self, oldest: int) -> None:
        for surprise in self._load.surprises:
            self.findings["a caller got an error other than DatabaseUnavailable"].append(surprise)
        await self._jobs()
        await self._runs()
        await self._debounced_jobs()
        self._order()
        await self._transactions()
        await self._ledger()
        await self._schedule()
        self._budgets()
        self._rate()
        self._vitals(oldest)
        for name, sql in LEFTOVERS.items():
            count = await self._admin.fetchval(sql)
            self._expect(not count, f"leaked {name}", count)

    def _expect(self, holds: object, finding: str, witness: object) -> None:
        if not holds:
            self.findings[finding].append(witness)

    async def _jobs(self) -> None:
        load, evidence = self._load, self._evidence
        stored = [0] * len(load.kinds)
        async with self._admin.transaction():
            async for id, name, status, key, result in self._admin.cursor(JOBS, prefetch=10_000):
                self._expect(not stored[key], "a dispatch made two jobs", key)
                stored[key] = id
                if status != ("buried" if name == "doomed" else "completed"):
                    self.findings["a job ended wrongly, or never"].append((id, name, status))
                elif name == "embed":
                    self._expect(key in evidence.embedded, "an item ended without having been in a batch", id)
                    self._expect(int(result) == key, "an item got another's result", id)
                elif evidence.job_of_key[key] != id:
                    self.findings["a job ended without its handler having run"].append(id)
                elif result and int(result) < evidence.last_attempt[key]:
                    self.findings["the result of a superseded attempt was stored"].append(id)
                if name in ("bill", "converse") and result:
                    self._completing_attempts[key] = int(result)
                if name in ("pay", "embed") and status == "completed":
                    self._effects[f"{name}:{key}"] = 1
        forgotten = 0
        for burst in load.bursts:
            missing = [load.job_ids[key] for key in burst.keys if stored[key] != load.job_ids[key]]
            may_be_lost = load.timeline.may_be_lost(burst.began, burst.ended)
            is_lost_whole = may_be_lost and not any(stored[key] for key in burst.keys)
            self._expect(not missing or is_lost_whole, "a dispatch that returned was lost", missing[:1])
            forgotten += len(missing)
        ids = [id for pair in zip(load.job_ids, stored, strict=True) if (id := max(pair))]
        self._expect(len(set(ids)) == len(ids), "an id was given to two jobs", len(ids) - len(set(ids)))
        self.figures["Dispatches that a lagging replica never received"] = f"{forgotten:,}"
        self._expect(not evidence.doubled_keys, "a dispatch ran as two jobs", len(evidence.doubled_keys))
        self.figures["Jobs dispatched, beside steps"] = f"{len(stored) - stored.count(0):,}"
        self.figures["Handlers that ran again"] = f"{evidence.repeats:,}"
        sizes = evidence.batch_sizes
        self._expect(1 < max(sizes, default=0) <= soak.BATCH_SIZE, "batches had the wrong size", dict(sizes))
        self.figures["Items of batches"] = f"{len(evidence.embedded):,} in {sizes.total():,} calls"

    async def _debounced_jobs(self) -> None:
        jobs, documents = await self._admin.fetch(REINDEXINGS), self._load.documents
        for id, status in jobs:
            self._expect(status == "completed", "a debounced job ended wrongly, or never", (id, status))
        for document in documents:
            self._expect((document, EDITS - 1) in self._evidence.indexed, "a last edit was lost", document)
        self._expect(len(jobs) < EDITS * len(documents), "no edits were merged", len(jobs))
        self.figures["Debounced edits"] = f"{EDITS * len(documents):,} in {len(jobs):,} jobs"

    def _order(self) -> None:
        """A job may start again, but never after a later one. A dispatch that raised has no known place."""
        count = 0
        for key, turns in self._evidence.turns.items():
            if key.startswith("stream:"):
                turns = [turn for turn in turns if self._load.job_ids[turn.number]]
                count += len(turns)
            for earlier, later in pairwise(sorted(turns)):
                self._expect(earlier.number <= later.number, "a job was overtaken", (key, earlier, later))
        self._expect(count, "no ordered job ran", count)
        self.figures["Starts under order keys"] = f"{count:,}"

    async def _runs(self) -> None:
        runs = {run["id"]: run for run in await self._admin.fetch(RUNS)}
        for id, (kind, key) in self._load.runs.items():
            run = runs.get(id)
            is_right = run and getattr(self, f"_is_right_{kind}")(
                run, json.loads(run["state"] or "null"), key
            )
            self._expect(is_right, f"a run of {kind} ended wrongly, or never", (key, run and tuple(run)[:4]))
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
        is_within = self._evidence.charged[key] <= run["spend"] <= soak.MAX_SPEND
        return is_within and run["status"] == "failed" and "max_spend" in run["error"]

    def _is_right_wanderer(self, run: Any, state: Any, key: int) -> bool:
        visits = self._evidence.wandered[key]
        return (
            run["status"] == "failed"
            and "max_cost_units" in run["error"]
            and sum(visits.values()) == run["cost_units"] <= soak.MAX_COST_UNITS
            and len(visits) == len(state["trail"]) == run["transitions"] == soak.MAX_COST_UNITS // 2
        )

    def _is_right_review(self, run: Any, state: Any, key: int) -> bool:
        self._effects.update([f"draft:{key}", *(f"square:{key}:{n}" for n in range(soak.CHILDREN))])
        return bool(run["status"] == "completed")  # The function checks its own results.

    def _is_right_parcel(self, run: Any, state: Any, key: int) -> bool:
        return (run["status"], state["trail"]) == ("completed", ["weigh", "label", "ship"])

    def _is_right_counter(self, run: Any, state: Any, key: int) -> bool:
        return (run["status"], state["count"]) == ("completed", EVENTS)

    async def _transactions(self) -> None:
        written = Counter(name for (name,) in await self._admin.fetch("SELECT name FROM effects"))
        for name in written - self._effects:
            self.findings["a transaction's write was doubled, or outlived its rollback"].append(name)
        for name in self._effects - written:
            self.findings["a transaction's write was lost"].append(name)
        self.figures["Writes through transaction()"] = f"{written.total():,}"

    async def _ledger(self) -> None:
        rows = await self._admin.fetch(LEDGER)
        stored = {receipt: (amount, is_settled) for receipt, amount, is_settled in rows}
        self._expect(len(stored) == len(rows), "a charge was stored twice", len(rows) - len(stored))
        for bill in self._evidence.bills:
            settled, unsettled = (soak.ACTUAL, True), (soak.WORST_CASE, False)
            found = stored.get(bill.receipt)
            self._expect(found in (settled, unsettled), "a charge that returned was lost", bill)
            # An attempt that is released before it settles gives its number to the next one.
            has_settled = bill.receipt in self._evidence.settled
            if has_settled and self._completing_attempts.get(bill.key) == bill.attempt:
                self._expect(found == settled, "a job completed without its settle", bill)
        most = 0
        for account, charged, spent in await self._admin.fetch(BALANCES):
            self._expect(charged == spent, "a balance differs from the ledger", (account, charged, spent))
            self._expect(charged <= soak.ALLOWANCE, "over the allowance", (account, charged))
            most = max(most, charged)
        self.figures["Charges to accounts"] = f"{len(rows):,}"
        self.figures["Most spent of an allowance"] = f"{most} of {soak.ALLOWANCE}"

    async def _schedule(self) -> None:
        times = sorted(self._load.timeline.real_time(at) for (at,) in await self._admin.fetch(BEATS))
        self._expect(self._evidence.beats, "the schedule never fired", 0)
        # Late ticks may crowd together, but no stretch of time holds more than two beyond its share.
        surplus = 0.0
        for earlier, later in pairwise(times):
            surplus = max(0.0, surplus + 1 - (later - earlier) / soak.BEAT)
            self._expect(surplus <= 2, "ticks fired twice", later)
        for earlier, later in pairwise([*times, time.time()]):
            self._expect(later - earlier < LONGEST_PAUSE, "the schedule stalled", earlier)

    def _budgets(self) -> None:
        peaks = dict.fromkeys(soak.BUDGETS, 0)
        for scope, spans in self._evidence.spans.items():
            kind, in_use = scope.partition(":")[0], 0
            edges = (edge for start, end, units in spans for edge in ((start, units), (end, -units)))
            for at, change in sorted(edges):
                in_use += change
                peaks[kind] = max(peaks[kind], in_use)
                self._expect(change < 0 or in_use <= soak.BUDGETS[kind], "over budget", (scope, in_use, at))
        for kind, peak in peaks.items():
            self.figures[f"Most in use: {kind}"] = f"{peak} of {soak.BUDGETS[kind]}"

    def _rate(self) -> None:
        times = sorted(at for at, _ in self._evidence.admissions)
        for first, one_too_many in zip(times, times[soak.RATE_UNITS :], strict=False):
            self._expect(one_too_many - first > soak.RATE_SECONDS - 1e-5, "over the rate", first)
        self.figures["Starts under the rate"] = f"{len(times):,}"

    def _vitals(self, oldest: int) -> None:
        """The first quarter is for warming up. The first permit, for one, starts tasks that stay."""
        samples = self._evidence.vitals[oldest]
        quarter = max(1, len(samples) // 4)
        warm = samples[quarter:]
        early, late = warm[:quarter], warm[-quarter:]
        before, after = (statistics.median(sample.rss for sample in part) for part in (early, late))
        self._expect(after <= before + MEMORY_SLACK, "a worker's memory grew", (before, after))
        for reading, slack in (("tasks", 5), ("descriptors", 20)):
            first, last = (min(getattr(sample, reading) for sample in part) for part in (warm, late))
            self._expect(last <= first + slack, f"a worker leaked {reading}", (first, last))
        self.figures["Oldest worker's memory"] = f"{before / 2**20:.0f} MiB, then {after / 2**20:.0f} MiB"
