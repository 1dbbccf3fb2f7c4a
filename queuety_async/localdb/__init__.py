"""A private PostgreSQL server, run from this machine's own binaries."""

from queuety_async.localdb.lifetimes import development, throwaway
from queuety_async.localdb.server import LocalPostgres

__all__ = ["LocalPostgres", "development", "throwaway"]
