"""Prometheus metrics: what this process runs, and what the database holds."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from queuety_async.app import Queuety
from queuety_async.context import Context
from queuety_async.errors import DatabaseUnavailable, RetryLater
from queuety_async.integrations.extras import extra
from queuety_async.integrations.labels import Labels
from queuety_async.monitoring import Monitor
from queuety_async.spend.totals import sum_balances

with extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Histogram, make_asgi_app
    from prometheus_client.core import GaugeMetricFamily

T = TypeVar("T")

BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 30, 60, 300, 1800)
READ_TIMEOUT = 8
"""Under Prometheus's default scrape timeout, so that a silent database still shows as down."""
UP = "queuety_database_up", "Whether the last reading of the database succeeded."


class Metrics:
    """Adds the app's metrics to `registry`, and is an ASGI app that serves all of that registry.

    Each request reads the database afresh. Where something else serves the registry, await `refresh()`
    now and then. Labels are bounded however many queues and groups there are.
    """

    def __init__(self, app: Queuety, registry: CollectorRegistry = REGISTRY) -> None:
        self._db = app.db
        self._monitor = Monitor(app)
        self._labels = Labels()
        self._gauges: list[GaugeMetricFamily] = []
        self._serve = make_asgi_app(registry)
        self._attempts = Histogram(
            "queuety_attempt_seconds",
            "How long handlers ran in this process.",
            ["handler", "outcome"],
            buckets=BUCKETS,
            registry=registry,
        )
        registry.register(self)
        app.middleware(self.time_attempt)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await self.refresh()
            await self._serve(scope, receive, send)

    def collect(self) -> list[GaugeMetricFamily]:
        return self._gauges

    async def refresh(self) -> None:
        """Read the database. If it is down, its gauges are left out rather than left stale."""
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                self._gauges = [*await self._read(), GaugeMetricFamily(*UP, value=1)]
        except (DatabaseUnavailable, TimeoutError):
            self._gauges = [GaugeMetricFamily(*UP, value=0)]

    async def time_attempt(self, context: Context, call_next: Callable[[], Awaitable[object]]) -> object:
        """The middleware that fills the histogram."""
        outcome, started = "failed", time.perf_counter()
        try:
            value = await call_next()
            outcome = "returned"
            return value
        except RetryLater:
            outcome = "retry_later"
            raise
        except asyncio.CancelledError:
            outcome = "stopped"
            raise
        finally:
            self._attempts.labels(context.name, outcome).observe(time.perf_counter() - started)

    async def _read(self) -> list[GaugeMetricFamily]:
        monitor, label = self._monitor, self._labels.of
        budgets = await monitor.budgets()
        self._labels.learn(budgets)
        queues = _by(await monitor.queues(), lambda row: (label("queue", row.queue),))
        backlogs = await monitor.waiting()
        jobs = (row for row in backlogs if not row.is_permit)
        waiting = _by(jobs, lambda row: (label("queue", row.queue), row.reason))
        permits = _by((row for row in backlogs if row.is_permit), lambda row: (row.reason,))
        scopes = _by(budgets, lambda row: (row.kind, label(row.kind, row.name)))
        workers = _by(await monitor.workers(), lambda row: (row.status,))
        workers.setdefault(("working",), [])  # an alert can see a zero, but not a missing series
        accounts = _by(await sum_balances(self._db), lambda row: (label("account", row.name),))
        now = await monitor.now()
        return [
            *_gauges(["queue"], queues, {
                "jobs_pending": ("Jobs that are due.", sum, lambda row: row.pending.value),
                "jobs_scheduled": ("Jobs that are not due.", sum, lambda row: row.scheduled.value),
                "jobs_processing": ("Jobs that are running.", sum, lambda row: row.processing),
                "jobs_buried": ("Jobs that are out of attempts.", sum, lambda row: row.buried.value),
                "jobs_capped": (
                    "1 if counting stopped at a cap, so that there may be more jobs.", max,
                    lambda row: row.pending.is_capped or row.scheduled.is_capped or row.buried.is_capped,
                ),
                "oldest_pending_seconds": (
                    "How long the oldest due job has waited.", max,
                    lambda row: (now - (row.pending_since or now)).total_seconds(),
                ),
            }),
            *_gauges(["queue", "reason"], waiting, {
                "jobs_waiting": ("Jobs that wait, by their reason.", sum, lambda row: row.jobs.value),
            }),
            GaugeMetricFamily(
                "queuety_jobs_lost", "Jobs whose worker has died.", len(await monitor.lost_jobs())),
            GaugeMetricFamily(
                "queuety_keys_blocked", "Keys that a buried job holds.", len(await monitor.blocked_keys())),
            GaugeMetricFamily(
                "queuety_permits_held", "Permits that are held.", await monitor.count_held_permits()),
            *_gauges(["reason"], permits, {
                "permits_waiting": ("Permits that wait, by their reason.", sum, lambda row: row.jobs.value),
            }),
            *_gauges(["kind", "name"], scopes, {
                "scope_active_units": ("The cost of running jobs.", sum, lambda row: row.active_units),
                "scope_fullness_ratio": ("The fullest limit's share in use.", max, lambda row: row.fullness),
                "scopes_full": ("How many have used up a limit.", sum, lambda row: row.fullness >= 1),
                "scopes_paused": ("How many are paused.", sum, lambda row: row.is_paused),
            }),
            *_gauges(["account"], accounts, {
                "account_spent": ("The spend of the present period.", sum, lambda row: row.spent),
                "account_unsettled": ("How much of that is not settled.", sum, lambda row: row.unsettled),
                "account_fullness_ratio": ("The fullest one's share spent.", max, lambda row: row.fullness),
                "accounts_exhausted": ("How many have nothing left.", sum, lambda row: row.exhausted),
            }),
            *_gauges(["status"], workers, {
                "workers": ("Live workers.", sum, lambda row: 1),
                "worker_slots": ("Jobs that they can run at once.", sum, lambda row: row.concurrency),
            }),
        ]  # fmt: skip


def _by(rows: Iterable[T], labels: Callable[[T], tuple[str, ...]]) -> dict[tuple[str, ...], list[T]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[labels(row)].append(row)
    return grouped


def _gauges(
    labels: list[str],
    grouped: Mapping[tuple[str, ...], list[T]],
    figures: Mapping[str, tuple[str, Callable[[Iterable[float]], float], Callable[[T], float]]],
) -> Iterator[GaugeMetricFamily]:
    """Each figure has its help text, how the rows under one label combine, and how to read a row."""
    for name, (text, combine, read) in figures.items():
        gauge = GaugeMetricFamily(f"queuety_{name}", text, labels=labels)
        for values, rows in grouped.items():
            gauge.add_metric(values, combine(map(read, rows)))
        yield gauge
