"""Two versions of an app's handlers share one schema, as they do in a rolling deploy."""

from dataclasses import dataclass, make_dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

import msgspec
import pytest
from pydantic import BaseModel, create_model

from queuety_async import InvalidPayload, NotFound
from tests.support.waiting import eventually, reaches


@pytest.fixture
async def old(open_app):
    old = await open_app()

    @old.job(max_attempts=1)
    async def greet(name: str, tone: Literal["warm"] = "warm") -> str:
        return f"old {name}"

    await old.worker().flush()
    return old


@pytest.fixture
def greet(app):
    @app.job(max_attempts=1)
    async def greet(name: str, tone: Literal["warm", "cool"] = "warm", title: str = "") -> str:
        return f"new {title}{name}"

    return greet


async def waits_for_other_code(job):
    async def explanation():
        found = await job.explain()
        return found.reason == "needs_other_code" and found

    return await eventually(explanation)


@pytest.mark.parametrize("new_argument", [{"title": "Dr "}, {"tone": "cool"}])
async def test_a_new_argument_waits_for_a_new_worker_and_blocks_nothing(app, old, greet, new_argument):
    async with old.worker(concurrency=1):
        newer = await greet.dispatch("Ana", **new_argument)
        assert await (await greet.dispatch("Bo")).result(20) == "old Bo"
        assert next(iter(new_argument)) in (await waits_for_other_code(newer)).detail
        status = await newer.status()
        assert (status.status, status.attempts) == ("pending", 0)
        async with app.worker():
            assert (await newer.result(20)).startswith("new")
    assert (await newer.status()).attempts == 1


async def test_one_old_worker_declines_for_all_with_the_same_version(app, old, greet, caplog):
    async with old.worker(), old.worker(), old.worker():
        await eventually(
            lambda: app.db.fetch("SELECT FROM queuety.workers HAVING count(handlers_digest) = 3")
        )
        await waits_for_other_code(await greet.dispatch("Ana", title="Dr "))
    assert caplog.text.count("is left for a worker with other code") == 1


async def test_a_step_whose_state_fits_only_the_new_version_waits_for_it(app, open_app):
    old = await open_app()

    @dataclass
    class Old:
        amount: int

    @dataclass
    class New:
        amount: str

    @old.step(name="bill")
    async def old_bill(state: Old): ...

    @app.step
    async def bill(state: New):
        return {"billed": state.amount}

    run = await app.workflow("billing").then(bill).dispatch({"amount": "ten"})
    assert await old.worker().flush() == 1
    assert (await run.status()).status == "running"
    await app.worker().flush()
    assert (await run.result(0))["billed"] == "ten"


@pytest.mark.parametrize(
    "payload", ['{"name": "Ana", "colour": 1}', "{}", '{"name": 7}', '{"name": ["Ana"], "title": ""}', "[]"]
)
@pytest.mark.slow_after_first
async def test_a_payload_that_fits_no_version_is_buried(app, old, greet, conn, payload):
    await app.worker().flush()
    job = app.jobs.get(await conn.fetchval("SELECT dispatch('greet', $1::text)", payload))
    await old.worker().flush()
    assert "doesn't fit its types" in (await reaches(job, "buried")).error


async def test_a_job_whose_version_has_been_gone_for_a_week_is_buried(env, old, greet):
    job = await greet.dispatch("Ana", title="Dr ")
    async with old.worker():
        await waits_for_other_code(job)
        await env.advance(timedelta(days=8))
        assert "title" in (await reaches(job, "buried")).error


@pytest.mark.parametrize(
    ("payload", "cause"),
    [({"nmae": "Ana"}, "nmae"), ({}, "name"), ({"name": 7}, "name"), ({"name": None}, "name")],
)
async def test_a_payload_that_fits_no_version_is_refused_at_dispatch(app, open_app, old, payload, cause):
    for sender in (old, await open_app()):
        with pytest.raises(InvalidPayload, match=cause):
            await sender.jobs.dispatch("greet", payload)
    assert await app.jobs.list() == []


async def test_a_dispatch_by_name_may_fit_any_published_version(app, open_app, old, greet):
    await app.worker().flush()
    for sender in (old, await open_app()):
        job = await sender.jobs.dispatch("greet", {"name": "Ana", "title": "Dr "})
        await app.worker().flush()
        assert await job.result(0) == "new Dr Ana"
    with pytest.raises(NotFound):
        await old.jobs.dispatch("greeet")


async def test_an_argument_of_the_wrong_type_is_refused_at_a_direct_dispatch(app):
    @app.job
    async def total(amounts: list[int], scale: float = 1) -> None: ...

    await total.dispatch([1, 2], 3)
    with pytest.raises(InvalidPayload, match=r"amounts\[1\]"):
        await total.dispatch([1, "two"])
    with pytest.raises(InvalidPayload, match="scale"):
        total.bind([], "3")


async def test_what_a_worker_would_convert_is_not_refused_by_name(app, open_app):
    class Order(BaseModel):
        count: int

    @app.job
    async def pay(amount: Decimal, rate: float, order: Order | None, tags: set[str], *, extra=None) -> str:
        return f"{amount} {rate} {order.count} {tags}"

    await app.worker().flush()
    payload = {"amount": 5, "rate": 2, "order": {"count": "3"}, "tags": ["a"], "extra": [{}]}
    job = await (await open_app()).jobs.dispatch("pay", payload)
    await app.worker().flush()
    assert await job.result(0) == "5 2.0 3 {'a'}"


async def test_an_item_of_a_batch_that_fits_only_the_new_version_waits_for_it(app, open_app):
    old = await open_app()

    @old.batch(size=10, name="double")
    async def old_double(items: list[int]) -> list[int]:
        return [item * 2 for item in items]

    @app.batch(size=10)
    async def double(items: list[int | str]) -> list[int | str]:
        return [item * 2 for item in items]

    number, text = await app.jobs.dispatch_many([double.bind(2), double.bind("a")])
    await old.worker().flush()
    assert await number.result(0) == 4
    assert (await text.status()).attempts == 0
    await app.worker().flush()
    assert await text.result(0) == "aa"


async def test_a_new_field_of_a_class_that_forbids_unknown_ones_waits(app, open_app):
    old = await open_app()

    def order_class(*fields):
        return msgspec.defstruct("Order", ["price", *fields], forbid_unknown_fields=True)

    Old, New = order_class(), order_class(("discount", int, 0))

    @old.job(name="bill")
    async def old_bill(order: Old) -> int:
        return order.price

    @app.job
    async def bill(order: New) -> int:
        return order.price - order.discount

    job = await bill.dispatch(New(10, 3))
    await old.worker().flush()
    await app.worker().flush()
    assert await job.result(0) == 7


def order_types(kind, *new_fields):
    """An order with lines, as one version of an app declares it."""
    if kind == "pydantic":
        line = create_model("Line", sku=(str, ...), **dict.fromkeys(new_fields, (int, 0)))
        return create_model("Order", lines=(list[line], ...), discount=(int, 0))
    make = make_dataclass if kind == "dataclass" else msgspec.defstruct
    line = make("Line", [("sku", str), *((name, int, 0) for name in new_fields)])
    return make("Order", [("lines", list[line]), ("discount", int, 0)])


@pytest.mark.parametrize("kind", ["dataclass", "struct", "pydantic"])
async def test_a_new_field_inside_an_argument_waits_for_a_worker_that_reads_it(app, open_app, kind):
    old = await open_app()

    @old.job(name="bill", max_attempts=1)
    async def old_bill(order: order_types(kind)) -> str:
        return "old"

    @app.job(max_attempts=1)
    async def bill(order: order_types(kind, "discount")) -> str:
        return f"{order.lines[0].discount} off"

    newer = await app.jobs.dispatch("bill", {"order": {"lines": [{"sku": "a", "discount": 5}]}})
    unknown_to_all = await app.jobs.dispatch("bill", {"order": {"lines": [{"sku": "a", "colour": "red"}]}})
    async with old.worker():
        assert await unknown_to_all.result(20) == "old"
        assert "order.lines[].discount" in (await waits_for_other_code(newer)).detail
    await app.worker().flush()
    assert (await newer.result(0), (await newer.status()).attempts) == ("5 off", 1)


async def test_a_durable_function_with_a_new_field_waits_for_a_worker_that_reads_it(app, open_app):
    old, new_order = await open_app(), order_types("struct", "discount")

    @old.durable(name="bill")
    async def old_bill(order: order_types("struct")) -> str:
        return "old"

    @app.durable
    async def bill(order: new_order) -> str:
        return f"{order.lines[0].discount} off"

    run = await bill.dispatch(msgspec.convert({"lines": [{"sku": "a", "discount": 5}]}, new_order))
    await old.worker().flush()
    assert (await run.status()).status == "running"
    await app.worker().flush()
    assert await run.result(0) == "5 off"
