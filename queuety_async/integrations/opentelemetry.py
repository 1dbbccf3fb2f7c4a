"""A span for each attempt at a job, in the trace of whatever dispatched it."""

from collections.abc import Awaitable, Callable

from queuety_async.app import Queuety
from queuety_async.context import Context
from queuety_async.errors import RetryLater
from queuety_async.integrations.extras import extra

with extra("opentelemetry"):
    from opentelemetry import trace
    from opentelemetry.context import Context as TraceContext
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# Not the global propagator: that adds baggage, which would be stored with every job.
_propagator = TraceContextTextMapPropagator()
HEADERS = ("traceparent", "tracestate")


def instrument(app: Queuety, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Trace the app's jobs, steps, branches and actions. Call it in dispatchers and in workers.

    Each attempt is a child of the span that was current when its job or run was dispatched. Spans hold
    ids and names, never arguments, state or results. A second call changes nothing.
    """
    if app.registry.tracer is _current_trace:
        return
    tracer = trace.get_tracer("queuety", tracer_provider=tracer_provider)

    async def in_span(context: Context, call_next: Callable[[], Awaitable[object]]) -> object:
        with tracer.start_as_current_span(
            context.name,
            _parent(context.trace),
            trace.SpanKind.CONSUMER,
            _attributes(context),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                return await call_next()
            except RetryLater:
                span.set_attribute("queuety.retry_later", True)
                raise
            except BaseException as error:
                span.record_exception(error)
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(trace.StatusCode.ERROR)
                raise

    app.registry.tracer = _current_trace
    # Outermost, so that the app's own middleware runs inside the span.
    app.registry.middleware.insert(0, in_span)


def _current_trace() -> str | None:
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return " ".join(headers[name] for name in HEADERS if name in headers) or None


def _parent(stored: str | None) -> TraceContext:
    """From an empty context, or untraced work would join whichever span the worker was started in."""
    headers = dict(zip(HEADERS, stored.split(" ", 1), strict=False)) if stored else {}
    return _propagator.extract(headers, TraceContext())


def _attributes(context: Context) -> dict[str, str | int]:
    known: dict[str, str | int | None] = {
        "messaging.system": "queuety",
        "messaging.operation.type": "process",
        "messaging.message.id": str(context.job_id),
        "queuety.job_id": context.job_id,
        "queuety.attempt": context.attempt,
        "queuety.workflow_id": context.workflow_id,
        "queuety.step_name": context.step_name,
        "queuety.index": context.index,
    }
    return {name: value for name, value in known.items() if value is not None}
