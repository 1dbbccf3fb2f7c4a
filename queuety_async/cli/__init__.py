"""The `queuety` command."""

from queuety_async.cli.root import main

__all__ = ["main"]
