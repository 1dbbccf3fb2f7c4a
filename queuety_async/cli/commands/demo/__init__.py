"""`queuety demo`: a durable function digests a folder and outlives its worker, and a loop is stopped."""

from queuety_async.cli.commands.demo.command import cli

__all__ = ["cli"]
