"""A span for each attempt at a job, in the trace of whatever dispatched it."""

from collections.abc import Awaitable, Callable

from queuety_async.app import Queuety
from queuety_async.context import Context
from queuety_async.errors import RetryLater
from queuety_async.integrations.extras import extra
from queuety_async.values.text import loggable

with extra("opentelemetry"):
    from opentelemetry import trace
    from opentelemetry.context import Context as TraceContext
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# The global propagator is not used, because it adds baggage, which would be stored with every job.
_propagator = TraceContextTextMapPropagator()
HEADERS = ("traceparent", "tracestate")
OPERATION = "process"


def instrument(app: Queuety, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Trace the app's jobs, steps, branches and actions. Call it in dispatchers and in workers.

    Each attempt is a child of the span that was current when its job or run was dispatched. Spans hold
    ids and names, never arguments, state or results. A second call changes nothing.
    """
    if app.registry.tracer is _current_trace:
        return
    tracer = trace.get_tracer("queuety", tracer_provider=tracer_provider)

    async def in_span(context: Context, call_next: Callable[[], Awaitable[object]]) -> object:
        parent = _parent(context.trace)
        dispatcher = trace.get_current_span(parent).get_span_context()
        with tracer.start_as_current_span(
            f"{OPERATION} {context.name}",
            parent,
            trace.SpanKind.CONSUMER,
            _attributes(context),
            # The conventions ask for a link to where the message was made, even if that is the parent too.
            links=[trace.Link(dispatcher)] if dispatcher.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                return await call_next()
            except RetryLater:
                span.set_attribute("queuety.retry_later", True)
                raise
            except BaseException as error:
                span.record_exception(loggable(error))
                span.set_attribute("error.type", _type_name(error))
                span.set_status(trace.StatusCode.ERROR)
                raise

    app.registry.tracer = _current_trace
    # It comes first, so that the app's own middleware runs inside the span.
    app.registry.middleware.insert(0, in_span)


def _current_trace() -> str | None:
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return " ".join(headers[name] for name in HEADERS if name in headers) or None


def _parent(stored: str | None) -> TraceContext:
    """It starts from an empty context. Untraced work would otherwise join the span that began the worker."""
    headers = dict(zip(HEADERS, stored.split(" ", 1), strict=False)) if stored else {}
    return _propagator.extract(headers, TraceContext())


def _type_name(error: BaseException) -> str:
    kind = type(error)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _attributes(context: Context) -> dict[str, str | int]:
    known: dict[str, str | int | None] = {
        "messaging.system": "queuety",
        "messaging.operation.name": OPERATION,
        "messaging.operation.type": OPERATION,
        "messaging.destination.name": context.name,
        "messaging.message.id": str(context.job_id),
        "messaging.message.conversation_id": context.workflow_id and str(context.workflow_id),
        "queuety.job_id": context.job_id,
        "queuety.attempt": context.attempt,
        "queuety.workflow_id": context.workflow_id,
        "queuety.step_name": context.step_name,
        "queuety.index": context.index,
    }
    return {name: value for name, value in known.items() if value is not None}
