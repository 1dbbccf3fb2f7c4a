"""`queuety demo`: a guarded workflow that digests a folder, under a shared budget."""

from queuety_async.cli.commands.demo.command import cli

__all__ = ["cli"]
