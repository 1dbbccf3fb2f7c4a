"""Help for testing a program that uses Queuety."""

from queuety_async.testing.environment import Environment, isolated
from queuety_async.testing.handler_context import FakeContext, context

__all__ = ["Environment", "FakeContext", "context", "isolated"]
