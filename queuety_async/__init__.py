"""Jobs, durable workflows and state machines for asyncio on PostgreSQL, with hard budgets."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from queuety_async.api import *  # noqa: F403
else:
    # Imported on first use, so that `queuety --help` doesn't load the engine.
    def __getattr__(name):
        if name[0].isupper() or name in ("current", "__all__"):
            return getattr(import_module("queuety_async.api"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
