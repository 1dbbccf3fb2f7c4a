import asyncio
import dataclasses
import enum
import functools
import threading
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID, uuid4

import anyio
import msgspec
import pydantic
import pytest

from queuety_async import InvalidDefinition, InvalidPayload, InvalidTransition, JobFailed, Queuety, current

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Tone(enum.Enum):
    DRY = "dry"


class Struct(msgspec.Struct):
    at: datetime
    tone: Tone
    note: str | msgspec.UnsetType = msgspec.UNSET


@dataclasses.dataclass
class Data:
    at: datetime
    parts: list[Struct]


@dataclasses.dataclass
class OtherData:
    n: int


class Model(pydantic.BaseModel):
    at: datetime
    path: Path
    pages: int = pydantic.Field(0, serialization_alias="pageCount")
    user_id: int = pydantic.Field(0, alias="userId")


async def test_an_async_handler_runs_on_the_loop_and_a_plain_one_in_a_thread(app):
    @app.job
    async def on_loop():
        return threading.get_ident()

    @app.job
    def in_thread():
        anyio.from_thread.run(current().progress, "half")
        return [threading.get_ident(), current().job_id]

    first, second = await on_loop.dispatch(), await in_thread.dispatch()
    assert await app.worker().flush() == 2
    thread, job_id = await second.result()
    assert await first.result() == threading.get_ident() != thread
    assert (job_id, (await second.status()).progress) == (second.id, "half")


async def test_a_handler_is_still_a_plain_function():
    app = Queuety()

    @app.job
    async def add(a: int, b: int = 1) -> int:
        """Adds."""
        return a + b

    assert await add(1, b=2) == 3
    assert app.job(lambda: 5, name="five")() == 5
    assert (add.__name__, add.__doc__) == ("add", "Adds.")


async def test_annotated_arguments_and_results_come_back_as_their_types(app):
    struct, model = Struct(NOON, Tone.DRY), Model(at=NOON, path=Path("/a"), pages=3, userId=7)
    cases = [
        (Struct, struct),
        (Data, Data(NOON, [struct])),
        (Model, model),
        (list[Model] | None, [model]),
        (dict[int, Decimal], {1: Decimal("0.10")}),
        (tuple[UUID, bytes, Tone], (uuid4(), b"\0\xff", Tone.DRY)),
        (set[int], {1, 2}),
    ]
    received, jobs = {}, []
    for number, (kind, value) in enumerate(cases):

        async def echo(value: kind, number: int) -> kind:
            received[number] = value
            return value

        jobs.append(await app.job(echo, name=f"echo{number}").dispatch(value, number))
    await app.worker().flush()
    for number, (_, value) in enumerate(cases):
        assert await jobs[number].result() == received[number] == value


async def test_wrapped_functions_keep_their_types(app):
    async def hour(offset: int, at: datetime) -> int:
        return at.hour + offset

    class Hour:
        async def __call__(self, at: datetime) -> int:
            return at.hour

    @functools.wraps(hour)
    def decorated(*args, **kwargs):
        return hour(*args, **kwargs)

    jobs = [
        await app.job(functools.partial(hour, 1), name="partial").dispatch(NOON),
        await app.job(Hour(), name="object").dispatch(NOON),
        await app.job(decorated).dispatch(2, NOON),
    ]
    await app.worker().flush()
    assert [await job.result() for job in jobs] == [13, 12, 14]


async def test_defaults_and_extra_keywords_reach_the_handler(app):
    @app.job
    async def gather(self, b=2, *, c=3, **rest):
        return [self, b, c, rest]

    job = await gather.dispatch(self=1, c=4, delay=5)
    await app.worker().flush()
    assert await job.result() == [1, 2, 4, {"delay": 5}]


@pytest.mark.parametrize(
    ("args", "kwargs", "why"),
    [
        ((), {}, "missing.*'a'"),
        ((1, 2), {}, "too many"),
        ((1,), {"a": 1}, "multiple"),
        ((1,), {"z": 1}, "'z'"),
    ],
)
def test_arguments_that_do_not_match_the_parameters_are_refused_at_once(args, kwargs, why):
    with pytest.raises(InvalidPayload, match=why):
        Queuety().job(lambda a: a, name="one").bind(*args, **kwargs)


async def test_a_payload_that_fits_no_version_is_buried_at_once_naming_the_field(app, conn):
    @app.job
    async def work(data: OtherData): ...

    await app.worker().flush()
    job = app.jobs.get(await conn.fetchval("""SELECT dispatch('work', '{"data": {"n": "seven"}}')"""))
    await app.worker().flush()
    status = await job.status()
    assert (status.status, status.attempts) == ("buried", 1)
    assert "$.data.n" in status.error


async def test_a_result_that_cannot_be_stored_buries_the_job_without_a_retry(app):
    job = await app.job(lambda: {"score": float("nan")}, name="score").dispatch()
    await app.worker().flush()
    with pytest.raises(JobFailed, match=r"\$\.score"):
        await job.result(0)


def test_annotations_that_no_worker_could_read_are_refused_before_a_job_is_stored():
    app = Queuety()

    @app.job
    async def either(data: Data | OtherData): ...

    @app.job
    async def unknown(data: "Missing"): ...  # noqa: F821

    with pytest.raises(InvalidDefinition, match="'either' can't be read from JSON"):
        either.bind(OtherData(1))
    with pytest.raises(InvalidDefinition, match="Missing"):
        unknown.bind(1)


def test_what_cannot_be_a_job_is_refused():
    app = Queuety()
    app.job(lambda: None, name="taken")

    async def generator():
        yield

    for function, options, why in [
        (lambda: None, {"name": "taken"}, "Two handlers"),
        (generator, {}, "emit"),
        (lambda *parts: None, {}, "by name"),
        (lambda a, /: None, {}, "by name"),
        ("mail", {}, "by keyword"),
    ]:
        with pytest.raises(InvalidDefinition, match=why):
            app.job(function, **options)


async def test_each_running_job_sees_its_own_context(app):
    together = asyncio.Barrier(3)

    @app.job
    async def who():
        await together.wait()
        context = current()
        return [context.job_id, context.name, context.attempt, context.workflow_id]

    jobs = [await who.dispatch() for _ in range(3)]
    await app.worker().flush()
    assert [await job.result() for job in jobs] == [[job.id, "who", 1, None] for job in jobs]
    with pytest.raises(InvalidTransition, match=r"testing\.context"):
        current()


async def test_middleware_wraps_jobs_steps_and_actions_with_the_first_outermost(app, ran):
    for label in ("outer", "inner"):

        async def around(context, call_next, label=label):
            ran.append(f"{label} {context.name}")
            return await call_next()

        app.middleware(around)

    await app.job(lambda: None, name="job").dispatch()
    await app.worker().flush()
    await app.workflow("flow").then(app.step(lambda state: None, name="step")).dispatch({})
    await app.worker().flush()
    await app.machine("machine").state("a").action(app.step(lambda state, event: None, name="act")).dispatch()
    await app.worker().flush()
    assert ran == [f"{label} {name}" for name in ("job", "step", "act") for label in ("outer", "inner")]


async def test_middleware_sees_errors_and_decides_the_result(app, doomed):
    @app.middleware
    async def rescue(context, call_next):
        try:
            return await call_next()
        except RuntimeError as error:
            return str(error)

    job = await doomed.dispatch()
    await app.worker().flush()
    assert await job.result() == "no luck"
    with pytest.raises(InvalidDefinition, match="call_next"):
        app.middleware(lambda context: None)
