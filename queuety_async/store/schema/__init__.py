"""Install, upgrade and check the schema."""

from queuety_async.store.schema.install import prepare_schema
from queuety_async.store.schema.upkeep import open_schema
from queuety_async.store.schema.versions import READ_VERSION

__all__ = ["READ_VERSION", "open_schema", "prepare_schema"]
