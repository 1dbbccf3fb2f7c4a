"""Which system runs which workloads, and on what settings: for a peer, the fastest that were found.

Two entries shape the workload instead. `runs` is the backlog of `steps`, sized to last each system a few
seconds, and `job` names the job that a worker serves, if that is not the empty one.
"""

from typing import NamedTuple

from benchmarks.peers.interface import Settings

JOBS = ("drain", "dispatch-32", "dispatch-1", "bulk", "latency", "limit")
WORKFLOWS = ("steps", "run-latency", "fan-out", "children")
FUNCTIONS = {"function-steps": "steps", "function-jobs": "steps", "function-latency": "run-latency"}
"""Each with the workload whose settings it begins from."""


class Contender(NamedTuple):
    title: str
    is_peer: bool
    workloads: tuple[str, ...]
    usual: Settings
    special: dict[str, Settings]
    set_ups: tuple[str, ...] = ("local", "cloud")

    def settings(self, workload: str) -> Settings:
        alike = self.special.get(FUNCTIONS.get(workload, workload), {})
        return self.usual | alike | self.special.get(workload, {})


CONTENDERS = {
    "queuety": Contender(
        "Queuety",
        is_peer=False,
        workloads=(*JOBS, "tenants", *WORKFLOWS, *FUNCTIONS),
        usual={"concurrency": 1000},
        special={
            "tenants": {"job": "order"},
            "limit": {"job": "limited"},
            "steps": {"runs": 10_000},
            "function-steps": {"pipeline": "with_steps", "concurrency": 100},
            "function-jobs": {"pipeline": "with_jobs"},
            "function-latency": {"pipeline": "with_steps"},
        },
    ),
    "pgqueuer": Contender(
        "PgQueuer",
        is_peer=True,
        workloads=(*JOBS, "tenants"),
        # A pool of 1 stands for the single-connection driver.
        usual={"batch_size": 1000, "worker_pool": 4, "client_pool": 1},
        special={
            "tenants": {"job": "order"},
            "latency": {"worker_pool": 1, "batch_size": 10},
            "limit": {"job": "limited", "worker_pool": 1, "batch_size": 2},
        },
    ),
    "absurd": Contender(
        "Absurd",
        is_peer=True,
        workloads=(*WORKFLOWS, *FUNCTIONS),
        usual={"clients": 4, "concurrency": 50, "poll_ms": 10},
        special={
            "steps": {"runs": 1000},
            # No pause at all is about 2 ms quicker, but such a worker spins while it is idle.
            "run-latency": {"clients": 1, "poll_ms": 1},
            "fan-out": {"clients": 1},
            "children": {"clients": 1, "child_clients": 1},
        },
    ),
    "dbos": Contender(
        "DBOS",
        is_peer=True,
        workloads=(*WORKFLOWS, *FUNCTIONS),
        usual={"threads": 4, "pool": 4, "concurrency": 1000, "poll_ms": 10},
        special={"steps": {"runs": 500}, "run-latency": {"poll_ms": 3}, "children": {"poll_ms": 100}},
    ),
    "restate": Contender(
        "Restate",
        is_peer=True,
        workloads=tuple(FUNCTIONS),
        usual={"partitions": 1, "batch": 256, "callers": 500},
        special={"steps": {"runs": 2000}},
        # Its server is linked statically, so no preloaded library can slow its commits.
        set_ups=("local",),
    ),
    "bare": Contender(
        "Bare SQL",
        is_peer=False,
        workloads=(*JOBS, "steps", "run-latency"),
        usual={"concurrency": 1000},
        special={"steps": {"runs": 10_000}, "limit": {"job": "limited"}},
    ),
}
