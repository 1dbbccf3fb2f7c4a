"""Fill in the templates of jobs that were dispatched from SQL, which can't read them."""

import msgspec

from queuety_async.errors import InvalidPayload
from queuety_async.jobs.dispatch import JobCall, dispatch_jobs
from queuety_async.jobs.handler import Registry
from queuety_async.jobs.job import Job
from queuety_async.store.connections import SchemaConnection
from queuety_async.values import codec
from queuety_async.values.text import described
from queuety_async.worker.running.failures import hook_spec

LOCK_UNFILLED = """
SELECT id, handler, payload FROM queuety.jobs WHERE status = 'unfilled' AND handler = ANY ($1::text[])
ORDER BY id LIMIT 200 FOR UPDATE SKIP LOCKED
"""
FILL = "SELECT queuety.fill_jobs($1::bigint[], $2::text::jsonb)"
BURY = "SELECT queuety.finish_jobs(ARRAY[$1::bigint], NULL, '{buried}', NULL, ARRAY[$2::text], NULL)"


async def fill_templates(registry: Registry, connection: SchemaConnection) -> None:
    """Fill a batch, in the caller's transaction. A job whose payload can't fill its templates is buried."""
    handlers = {name: handler for name, handler in registry.handlers.items() if isinstance(handler, Job)}
    specs = {}
    for id, name, payload in await connection.fetch(LOCK_UNFILLED, list(handlers)):
        handler = handlers[name]
        try:
            codec.reader(dict, f"The payload of {name!r}")(payload)
            specs[id] = handler.recipe.call(payload, codec.decode).spec
        except InvalidPayload as error:
            await connection.fetch(BURY, id, described(error))
            if (hook := hook_spec(handler)) is not None:
                hook = msgspec.structs.replace(hook, queue=handler.declared.complete().queue)
                call: JobCall[None] = JobCall(hook, codec.dump({"job_id": id}), codec.decode)
                await dispatch_jobs(registry, [call], connection.connection)
    if specs:
        await connection.fetch(FILL, list(specs), codec.dump(specs))
