"""The samples of a run, as Markdown, JSON and SVG."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness.output import Bar, bar_chart, figure, table
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.interface import Settings
from benchmarks.peers.workloads import WORKLOADS, Sample


@dataclass
class Result:
    """The rounds of one system on one workload."""

    settings: Settings
    samples: list[Sample] = field(default_factory=list)

    @property
    def values(self) -> list[float]:
        return sorted(sample["value"] for sample in self.samples)

    @property
    def median(self) -> float:
        return median(self.values)


class Comparison(NamedTuple):
    best_peer: str
    ratio: float
    target: float
    met: bool


@dataclass
class Report:
    set_up: str
    facts: dict[str, str]
    results: dict[str, dict[str, Result]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, workload: str, system: str, settings: Settings, sample: Sample) -> None:
        self.results.setdefault(workload, {}).setdefault(system, Result(settings)).samples.append(sample)

    def compare(self, workload: str) -> Comparison | None:
        spec = WORKLOADS[workload]
        costs = {system: spec.cost(result.median) for system, result in self.results[workload].items()}
        peers = [system for system in costs if CONTENDERS[system].is_peer]
        if "queuety" not in costs or not peers:
            return None
        best = min(peers, key=costs.__getitem__)
        ratio = costs[best] / costs["queuety"]
        target = spec.target_on(self.set_up)
        return Comparison(best, ratio, target, ratio >= target)

    def markdown(self) -> str:
        parts = [
            self._summary(),
            "Figures are medians of the rounds. A ratio says how many times better Queuety is than the best "
            "peer; for the limit, it compares the unused share.",
            self._details(),
            "Peak memory is that of a worker process, or of the client where only dispatch is timed.",
            "\n".join(f"- {name}: {value}" for name, value in self.facts.items()),
            *(f"**Failed:** {failure}" for failure in self.failures),
        ]
        return "\n\n".join(parts) + "\n"

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "peers.md").write_text(self.markdown())
        (directory / "peers.json").write_text(self._json())
        (directory / "peers.svg").write_text(self._chart())

    def _summary(self) -> str:
        systems = [name for name in CONTENDERS if any(name in results for results in self.results.values())]
        rows = []
        for workload, results in self.results.items():
            spec, comparison = WORKLOADS[workload], self.compare(workload)
            medians = [figure(results[name].median) if name in results else "" for name in systems]
            ratio = f"{comparison.ratio:.2f}x" if comparison else ""
            verdict = "" if not comparison else ", met" if comparison.met else ", missed"
            share = ""
            if {"queuety", "bare"} <= results.keys():
                share = f"{spec.speed(results['queuety'].median) / spec.speed(results['bare'].median):.0%}"
            rows.append(
                [spec.title, spec.unit, *medians, ratio, f"{spec.target_on(self.set_up)}x{verdict}", share]
            )
        titles = [CONTENDERS[name].title for name in systems]
        return table(["Workload", "Unit", *titles, "Ratio", "Target", "Of bare SQL"], rows)

    def _details(self) -> str:
        rows = []
        for workload, results in self.results.items():
            for system, result in results.items():
                tails = [sample["p99_ms"] for sample in result.samples if sample["p99_ms"] is not None]
                rows.append(
                    [
                        workload,
                        CONTENDERS[system].title,
                        f"{figure(result.values[0])} to {figure(result.values[-1])}",
                        figure(median(tails)) if tails else "",
                        figure(max(sample["memory_mb"] for sample in result.samples)),
                        " ".join(f"{name}={value}" for name, value in result.settings.items()),
                    ]
                )
        return table(["Workload", "System", "Range", "p99, ms", "Peak MB", "Settings"], rows)

    def _json(self) -> str:
        workloads = {
            workload: {
                "unit": WORKLOADS[workload].unit,
                "comparison": comparison._asdict() if (comparison := self.compare(workload)) else None,
                "systems": {
                    name: {"median": result.median, **vars(result)} for name, result in results.items()
                },
            }
            for workload, results in self.results.items()
        }
        return json.dumps({"facts": self.facts, "workloads": workloads, "failures": self.failures}, indent=2)

    def _chart(self) -> str:
        panels = {}
        for workload, results in self.results.items():
            spec = WORKLOADS[workload]
            title = f"{spec.title} ({spec.unit}; {'lower' if spec.unit == 'ms' else 'higher'} is better)"
            panels[title] = [
                Bar(
                    CONTENDERS[name].title,
                    result.median,
                    result.values[0],
                    result.values[-1],
                    name == "queuety",
                )
                for name in CONTENDERS
                if (result := results.get(name))
            ]
        return bar_chart(panels)
