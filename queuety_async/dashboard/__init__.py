"""A live web dashboard. It needs the extra `dashboard`."""

from queuety_async.integrations.extras import extra

with extra("dashboard"):
    from queuety_async.dashboard.application import Dashboard
    from queuety_async.dashboard.server import serve

__all__ = ["Dashboard", "serve"]
