"""Install, upgrade and check the schema."""

from queuety_async.store.schema.install import prepare_schema
from queuety_async.store.schema.versions import READ_VERSION

__all__ = ["READ_VERSION", "prepare_schema"]
