"""What a system's module provides. One that has only jobs, or only workflows, leaves the rest out.

Every handler reports its key to `benchmarks.harness.ledger`. The jobs are:

- `empty`, which does nothing more;
- `order`, which decodes the 2 kB of `order_for(key)`. Queuety checks its types, and admits it against its
  tenant's budget and two shared groups. A peer runs it with no limits at all;
- `limited`, which holds one of `LIMIT` slots, shared by all workers, for `HOLD_SECONDS`.

A workflow takes `first` and `width`:

- `pipeline` has `STEPS` steps, keyed from `first`;
- `fan_out` has `width` branches, keyed from `first`, and then a joining step, keyed `first + width`;
- `children` is the same, with a child workflow of one step in place of each branch.
"""

import hashlib
import importlib
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, cast

LIMIT = 12
HOLD_SECONDS = 0.02
STEPS = 5
TENANTS = 1000

Settings = dict[str, Any]


def order_for(key: int) -> dict[str, Any]:
    """About 2 kB as JSON, which compresses no better than text does."""
    words = hashlib.shake_128(b"%d" % key).hexdigest(800)
    return {
        "key": key,
        "tenant": key % TENANTS,
        "lines": [{"text": words[at : at + 160], "quantity": at, "price": 9.5} for at in range(0, 1600, 160)],
    }


class Client(Protocol):
    """Each call returns once its work is committed."""

    async def dispatch(self, key: int) -> object: ...

    async def dispatch_many(self, job: str, keys: Sequence[int]) -> object: ...

    async def start(self, workflow: str, first: int, width: int) -> object:
        """Returns the id that `RUN_COMPLETED` takes."""


class System(Protocol):
    # Queries, for a connection that is not the system's own.
    NO_JOBS_LEFT: str
    COUNT_COMPLETED_JOBS: str
    RUN_COMPLETED: str
    COUNT_COMPLETED_RUNS: str

    def connect(self, dsn: str, settings: Settings) -> AbstractAsyncContextManager[Client]:
        """Installs the schema in an empty database."""

    async def work(self, dsn: str, settings: Settings) -> None:
        """Runs a worker for good."""


def load(system: str) -> System:
    return cast(System, importlib.import_module(f"benchmarks.peers.systems.{system}"))
