import asyncio

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from queuety_async import RetryLater, current
from queuety_async.integrations.opentelemetry import instrument


def handler_of(span):
    return span.name.removeprefix("process ")


class Tracing:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if handler_of(span) == name]

    def children_of(self, parent):
        spans = self.exporter.get_finished_spans()
        wanted = (parent.context.trace_id, parent.context.span_id)
        return sorted(
            handler_of(s) for s in spans if s.parent and (s.context.trace_id, s.parent.span_id) == wanted
        )


@pytest.fixture
def tracing(app):
    tracing = Tracing()
    instrument(app, tracing.provider)
    return tracing


async def test_one_trace_runs_from_a_request_through_steps_branches_and_children(app, tracing):
    @app.job
    async def notify(): ...

    @app.step
    async def plan(state):
        return {"items": [1, 2], "tasks": ["a", "b"]}

    @app.step
    async def branch(state, item): ...

    @app.step
    async def in_child(state): ...

    @app.step
    async def publish(state):
        await notify.dispatch()

    child = app.workflow("child").then(in_child)
    flow = (
        app.workflow("flow")
        .then(plan)
        .for_each("items", branch)
        .start_agents("tasks", child)
        .wait_for_agents()
        .run_workflow(child)
        .wait_for_signal("go")
        .then(publish)
    )
    with tracing.span("request") as request:
        run = await flow.dispatch()
    await run.signal("go")
    async with app.worker():
        await run.result(timeout=20)
    await app.worker().flush()

    assert tracing.children_of(request) == ["branch"] * 2 + ["in_child"] * 3 + ["plan", "publish"]
    assert tracing.children_of(tracing.named("publish")[0]) == ["notify"]
    assert {span.attributes["queuety.index"] for span in tracing.named("branch")} == {0, 1}
    assert tracing.named("plan")[0].attributes["queuety.workflow_id"] == run.id
    assert len({span.attributes["queuety.workflow_id"] for span in tracing.named("in_child")}) == 3


async def test_every_way_to_dispatch_joins_the_trace(app, conn, tracing):
    @app.job
    async def job(n: int): ...

    @app.step
    async def step(state): ...

    @app.step
    async def action(state, event): ...

    flow = app.workflow("flow").then(step)
    machine = app.machine("machine").state("a").action(action)
    await app.worker().flush()
    with tracing.span("request") as request:
        first = await job.dispatch(1)
        await job.options(connection=conn).dispatch(2)
        await job.options(unique=True).dispatch(3)
        await job.options(after=first).dispatch(4)
        await app.jobs.dispatch("job", {"n": 5})
        await app.jobs.dispatch_many([job.bind(6), job.bind(7)])
        await flow.idempotency_key("key").dispatch()
        await app.workflows.dispatch_many([flow.bind({})])
        await machine.dispatch()
    await app.worker().flush()

    assert tracing.children_of(request) == ["action"] + ["job"] * 7 + ["step"] * 2


async def test_concurrent_requests_keep_their_own_traces(app, tracing):
    @app.job
    async def job(n: int):
        return trace.get_current_span().get_span_context().trace_id

    async def request(n):
        with tracing.span("request") as span:
            return await job.dispatch(n), span.context.trace_id

    dispatched = await asyncio.gather(*map(request, range(20)))
    await app.worker().flush()

    for handle, trace_id in dispatched:
        assert await handle.result() == trace_id


async def test_spans_of_a_threaded_handler_nest_under_its_own(app, tracing):
    @app.job
    def blocking():
        with tracing.span("query"):
            pass

    await blocking.dispatch()
    await app.worker().flush()

    assert tracing.children_of(tracing.named("blocking")[0]) == ["query"]


async def test_untraced_work_does_not_join_the_span_that_the_worker_started_in(app, tracing):
    @app.job
    async def job(): ...

    await job.dispatch()
    with tracing.span("startup"):
        await app.worker().flush()

    [span] = tracing.named("job")
    assert span.parent is None


async def test_a_failure_is_an_error_and_retry_later_is_not(app, env, tracing):
    raised = [RetryLater(60), KeyError("boom")]

    @app.job(backoff=[60])
    async def flaky():
        if raised:
            raise raised.pop(0)

    with tracing.span("request") as request:
        await flaky.dispatch()
    for _ in range(3):
        await app.worker().flush()
        await env.advance(120)

    put_off, failed, completed = tracing.named("flaky")
    assert tracing.children_of(request) == ["flaky"] * 3
    assert put_off.status.is_ok and put_off.attributes["queuety.retry_later"]
    assert not failed.status.is_ok and failed.attributes["error.type"] == "KeyError"
    assert completed.status.is_ok and completed.attributes["queuety.attempt"] == 2


async def test_neither_payloads_nor_baggage_are_kept(app, tracing):
    @app.job
    async def job(card: str):
        return [card, current().trace]

    token = context.attach(baggage.set_baggage("user", "secret"))
    with tracing.span("request"):
        handle = await job.dispatch("secret")
    context.detach(token)
    await app.worker().flush()

    assert "secret" not in (await handle.result())[1]
    assert "secret" not in tracing.named("job")[0].to_json()


async def test_instrumenting_twice_makes_one_span(app, tracing):
    @app.job
    async def job(): ...

    instrument(app, tracing.provider)
    await job.dispatch()
    await app.worker().flush()

    assert len(tracing.named("job")) == 1


async def test_a_span_follows_the_conventions_for_messaging(app, tracing):
    @app.job(max_attempts=1)
    async def greet():
        raise asyncio.QueueEmpty

    with tracing.span("request") as request:
        job = await greet.dispatch()
    await app.worker().flush()

    [span] = tracing.named("greet")
    assert (span.name, span.kind) == ("process greet", trace.SpanKind.CONSUMER)
    assert [link.context.span_id for link in span.links] == [request.context.span_id]
    assert {name: value for name, value in span.attributes.items() if not name.startswith("queuety.")} == {
        "messaging.system": "queuety",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "greet",
        "messaging.message.id": str(job.id),
        "error.type": "asyncio.queues.QueueEmpty",
    }
