"""The ledger, read into the shapes that the judge needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.soak.fleet import Fleet
from benchmarks.soak.ledger import Entry, entries


class Span(NamedTuple):
    start: float
    end: float
    units: int


class Vitals(NamedTuple):
    rss: int
    tasks: int
    descriptors: int


class Account:
    def __init__(self, fleet: Fleet, keys: int) -> None:
        self.job_of_key = [0] * keys
        self.last_attempt = [0] * keys
        self.doubled_keys: set[int] = set()
        self.repeats = 0
        self.spans: dict[str, list[Span]] = defaultdict(list)
        self.admissions: set[tuple[float, int]] = set()
        self.charged: Counter[int] = Counter()
        self.wandered: dict[int, dict[int, int]] = defaultdict(dict)
        self.beats: set[int] = set()
        self.vitals: dict[int, list[Vitals]] = defaultdict(list)
        self._fleet = fleet
        self._taken: dict[tuple[int, str], Entry] = {}
        for entry in entries(fleet.directory):
            self._read(entry)
        for take in self._taken.values():
            self._close(take, fleet.ended_at[take.pid])

    def _read(self, entry: Entry) -> None:
        match entry.kind, *entry.fields:
            case "ran", key, job_id, attempt:
                self._ran(int(key), int(job_id), int(attempt))
            case "take", token, *_:
                self._taken[entry.pid, token] = entry
            case "give", token:
                self._close(self._taken.pop((entry.pid, token)), entry.at)
            case "admitted", job_id, at:
                self.admissions.add((float(at), int(job_id)))
            case "charged", key, amount:
                self.charged[int(key)] += int(amount)
            case "wandered", key, lap, cost:
                self.wandered[int(key)][int(lap)] = int(cost)
            case "beat", job_id:
                self.beats.add(int(job_id))
            case "vitals", *readings:
                self.vitals[entry.pid].append(Vitals(*map(int, readings)))
            case _:
                raise ValueError(f"The ledger has an unknown entry: {entry}")

    def _ran(self, key: int, job_id: int, attempt: int) -> None:
        if self.job_of_key[key] == job_id:
            self.repeats += 1
        elif self.job_of_key[key]:
            self.doubled_keys.add(key)
        self.job_of_key[key] = job_id
        self.last_attempt[key] = max(self.last_attempt[key], attempt)

    def _close(self, take: Entry, end: float) -> None:
        for start, stop in self._under_lease(take.pid, take.at, end):
            for scope, units in (field.split("=") for field in take.fields[1:]):
                self.spans[scope].append(Span(start, stop, int(units)))

    def _under_lease(self, pid: int, start: float, end: float) -> Iterator[tuple[float, float]]:
        """A frozen worker's jobs count until its lease ends, and again once it has had time to notice."""
        for lapsed, noticed in self._fleet.lapses[pid]:
            if lapsed < end and start < noticed:
                if start < lapsed:
                    yield start, lapsed
                start = noticed
        if start < end:
            yield start, end
