"""The journal, read into the shapes that the judge needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.soak.fleet import LEASE, Fleet
from benchmarks.soak.journal import Entry, entries
from benchmarks.soak.timeline import Timeline

LONGEST_DELAY = 3 * LEASE
"""Between a claim and its handler's entry, if the worker is frozen in between."""


class Span(NamedTuple):
    start: float
    end: float
    units: int


class Vitals(NamedTuple):
    rss: int
    tasks: int
    descriptors: int


class Bill(NamedTuple):
    """A charge that returned."""

    receipt: str
    key: int
    attempt: int
    began: float


class Turn(NamedTuple):
    """The start of a job that has an order key or a debounce key. `number` rises with each dispatch."""

    at: float
    number: int


class Evidence:
    def __init__(self, fleet: Fleet, keys: int, timeline: Timeline) -> None:
        self.job_of_key = [0] * keys
        self.last_attempt = [0] * keys
        self.doubled_keys: set[int] = set()
        self.repeats = 0
        self.spans: dict[str, list[Span]] = defaultdict(list)
        self.admissions: set[tuple[float, int]] = set()
        self.charged: Counter[int] = Counter()
        self.bills: list[Bill] = []
        self.settled: set[str] = set()
        self.wandered: dict[int, dict[int, int]] = defaultdict(dict)
        self.turns: dict[str, list[Turn]] = defaultdict(list)
        self.indexed: set[tuple[int, int]] = set()
        self.batch_sizes: Counter[int] = Counter()
        self.embedded: set[int] = set()
        self.beats: set[int] = set()
        self.vitals: dict[int, list[Vitals]] = defaultdict(list)
        self._fleet = fleet
        self._timeline = timeline
        self._taken: dict[tuple[int, str], Entry] = {}
        for entry in entries(fleet.directory):
            self._read(entry)
        for take in self._taken.values():
            self._close(take, fleet.ended_at[take.pid])

    def _read(self, entry: Entry) -> None:
        match entry.kind, *entry.fields:
            case "ran", key, job_id, attempt:
                # If its claim was forgotten, the number of this attempt is used again.
                is_forgotten = self._timeline.may_be_lost(entry.at - LONGEST_DELAY, entry.at)
                self._ran(int(key), int(job_id), 0 if is_forgotten else int(attempt))
            case "take", token, *_:
                self._taken[entry.pid, token] = entry
            case "give", token:
                self._close(self._taken.pop((entry.pid, token)), entry.at)
            case "admitted", job_id, at:
                admitted_at = self._timeline.real_time(float(at))
                if not self._timeline.may_be_lost(admitted_at, admitted_at + 0.5):
                    self.admissions.add((admitted_at, int(job_id)))
            case "charged", key, amount, began:
                if not self._timeline.may_be_lost(float(began), entry.at):
                    self.charged[int(key)] += int(amount)
            case "billed", receipt, key, attempt, began:
                if not self._timeline.may_be_lost(float(began), entry.at + LONGEST_DELAY):
                    self.bills.append(Bill(receipt, int(key), int(attempt), float(began)))
            case "settled", receipt:
                self.settled.add(receipt)
            case "wandered", key, visit, cost:
                self.wandered[int(key)][int(visit)] = int(cost)
            case "turn", key, number:
                is_forgotten = self._timeline.may_be_lost(entry.at - LONGEST_DELAY, entry.at)
                lapses = self._fleet.lapses[entry.pid, "job"]
                if not is_forgotten and not any(since <= entry.at < until for since, until in lapses):
                    self.turns[key].append(Turn(entry.at, int(number)))
            case "indexed", document, revision:
                self.indexed.add((int(document), int(revision)))
            case "batch", *keys:
                self.batch_sizes[len(keys)] += 1
                self.embedded.update(map(int, keys))
            case "beat", job_id:
                self.beats.add(int(job_id))
            case "vitals", *readings:
                self.vitals[entry.pid].append(Vitals(*map(int, readings)))
            case _:
                raise ValueError(f"The journal has an unknown entry: {entry}")

    def _ran(self, key: int, job_id: int, attempt: int) -> None:
        if self.job_of_key[key] == job_id:
            self.repeats += 1
        elif self.job_of_key[key]:
            self.doubled_keys.add(key)
        self.job_of_key[key] = job_id
        self.last_attempt[key] = max(self.last_attempt[key], attempt)

    def _close(self, take: Entry, end: float) -> None:
        holder = take.fields[0].partition(":")[0]
        for start, stop in self._under_lease(take.pid, holder, take.at, end):
            for scope, units in (field.split("=") for field in take.fields[1:]):
                self.spans[scope].append(Span(start, stop, int(units)))

    def _under_lease(self, pid: int, holder: str, start: float, end: float) -> Iterator[tuple[float, float]]:
        """A frozen worker's jobs count until its lease ends, and again once it has had time to notice."""
        for lapsed, noticed in self._fleet.lapses[pid, holder]:
            if lapsed < end and start < noticed:
                if start < lapsed:
                    yield start, lapsed
                start = noticed
        if start < end:
            yield start, end
