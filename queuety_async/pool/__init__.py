"""Workers as processes: one alone, or a pool of them."""

from queuety_async.pool.parent import run_pool
from queuety_async.pool.process import run_worker_process
from queuety_async.pool.sizing import PoolSettings

__all__ = ["PoolSettings", "run_pool", "run_worker_process"]
