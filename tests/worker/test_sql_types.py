"""Rows cross between Python and SQL by position, so both must have the same fields in the same order."""

import importlib
import pkgutil
import re

import queuety_async
from queuety_async.store.sql_source import in_schema

FIELDS = "SELECT attname FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0 ORDER BY attnum"


def mirrored_types():
    """Each class whose docstring opens with the name of a SQL type and a full stop or a colon."""
    for module in pkgutil.walk_packages(queuety_async.__path__, "queuety_async."):
        if (
            module.name.split(".")[1] in ("worker", "workflows")
            or module.name == "queuety_async.jobs.outcome"
        ):
            for value in vars(importlib.import_module(module.name)).values():
                named = isinstance(value, type) and re.match(r"`(queuety\.\w+)`[.:]", value.__doc__ or "")
                if named and value.__module__ == module.name:
                    yield named[1], getattr(value, "_fields", None) or value.__struct_fields__


async def test_each_request_and_reply_has_the_fields_of_its_sql_type(env, conn):
    in_python = dict(mirrored_types())
    assert {"queuety.claim_request", "queuety.claimed_job", "queuety.settle_reply"} <= in_python.keys()
    for name, fields in in_python.items():
        assert tuple(row[0] for row in await conn.fetch(FIELDS, in_schema(name, env.schema))) == fields, name
