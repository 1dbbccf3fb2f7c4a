"""Two versions of an app's handlers share one schema, as they do in a rolling deploy."""

import asyncio
from dataclasses import dataclass, make_dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

import msgspec
import pytest
from pydantic import BaseModel, create_model

from queuety_async import InvalidPayload, NotFound, Rate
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


@pytest.mark.parametrize(
    "options",
    [
        {"rate_limit": Rate(2, per=3600)},
        {"queue": "slow", "rate_units": 5},
        {"concurrency_group": "tokens", "cost_units": 5},
        {"uses": {"tokens": 5, "unlimited": 1}},
        {"uses": {"tokens": 3}, "concurrency_group": "tokens", "rate_units": 2},
    ],
)
async def test_a_job_that_is_left_for_other_code_gives_back_just_its_own_part_of_a_rate(
    app, open_app, options
):
    old = await open_app()
    old.job(lambda: None, name="call", **options)
    call = app.job(lambda is_new=False: None, name="call", **options)
    await app.groups.set_rate("tokens", Rate(10, per=3600))
    await app.queues.set_rate("slow", Rate(10, per=3600))
    jobs = [await call.dispatch(), await call.dispatch(True), await call.dispatch(True)]
    await old.worker().flush()
    await app.worker().flush()
    statuses = [(await job.status()).status for job in jobs]
    assert (statuses[0], sorted(statuses[1:])) == ("completed", ["completed", "pending"])


@pytest.mark.parametrize(("items", "expected"), [(["a", "b"], "completed"), (["a", 1], "pending")])
async def test_a_batch_gives_its_start_back_only_if_all_its_items_are_left(app, open_app, items, expected):
    old, options = await open_app(), {"size": 2, "name": "send", "rate_limit": Rate(1, per=3600)}

    @old.batch(**options)
    async def old_send(items: list[int]) -> None: ...

    @app.batch(**options)
    async def send(items: list[int | str]) -> None: ...

    first, _ = await app.jobs.dispatch_many([send.bind(item) for item in items])
    await old.worker().flush()
    await app.worker().flush()
    assert (await first.status()).status == expected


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


async def test_a_new_field_in_one_model_of_a_union_waits_for_a_worker_that_reads_it(app, open_app):
    def payment_type(**new_fields):
        card = create_model("Card", kind=(Literal["card"], ...), **new_fields)
        cash = create_model("Cash", kind=(Literal["cash"], ...), tip=(int, 0))
        return create_model("Payment", means=(list[card | cash], ...))

    old = await open_app()

    @old.job(name="pay")
    async def old_pay(payment: payment_type()) -> str:
        return "old"

    @app.job
    async def pay(payment: payment_type(tip=(int, 0))) -> str:
        return f"a tip of {payment.means[0].tip}"

    card = await app.jobs.dispatch("pay", {"payment": {"means": [{"kind": "card", "tip": 5}]}})
    cash = await app.jobs.dispatch("pay", {"payment": {"means": [{"kind": "cash", "tip": 5}]}})
    await old.worker().flush()
    await app.worker().flush()
    assert (await card.result(0), await cash.result(0)) == ("a tip of 5", "old")


ORDER = {"lines": [{"sku": "a", "discount": 5}], "discount": 0}


async def publish_checkout(app, order_type, *more_keys):
    """A workflow whose one step reads the order and writes it back."""

    @app.step
    async def review(state: make_dataclass("Checkout", [("order", order_type), *more_keys])):
        return state

    await app.worker().flush()
    return app.workflow("checkout").then(review)


@pytest.mark.parametrize("kind", ["dataclass", "pydantic"])
async def test_an_old_step_never_writes_a_value_back_without_its_new_field(app, open_app, kind):
    old = await open_app()
    await publish_checkout(old, order_types(kind))
    checkout = await publish_checkout(app, order_types(kind, "discount"))
    run = await checkout.dispatch({"order": ORDER})
    await old.worker().flush()
    [job] = await app.jobs.list(workflow_id=run.id)
    await app.worker().flush()
    assert await run.result(0) == {"order": ORDER}
    assert (job.attempts, "state.order.lines[].discount" in job.error) == (0, True)


async def test_a_step_does_not_wait_for_an_earlier_version_that_read_more(app, open_app):
    checkout = await publish_checkout(await open_app(), order_types("struct", "discount"))
    await publish_checkout(app, order_types("struct"))
    run = await checkout.dispatch({"order": ORDER})
    await app.worker().flush()
    assert (await run.result(0))["order"]["lines"] == [{"sku": "a"}]


async def test_an_old_step_runs_and_keeps_the_keys_and_fields_that_are_not_its_to_read(app, open_app):
    old = await open_app()
    await publish_checkout(old, order_types("struct"))
    checkout = await publish_checkout(app, order_types("struct"), ("coupon", str))
    run = await checkout.dispatch({"order": {"lines": [], "unknown_to_all": 1}, "coupon": "SPRING"})
    await old.worker().flush()
    assert (await run.result(0))["coupon"] == "SPRING"


async def test_a_branch_whose_item_has_a_new_field_waits_for_a_worker_that_reads_it(app, open_app):
    old = await open_app()

    @old.step(name="price")
    async def old_price(state, order: order_types("struct")):
        return "old"

    await old.worker().flush()

    @app.step
    async def price(state, order: order_types("struct", "discount")):
        return order.lines[0].discount

    flow = app.workflow("prices").for_each("orders", price, result_key="prices")
    await app.worker().flush()
    run = await flow.dispatch({"orders": [ORDER, {"lines": [{"sku": "b"}]}]})
    await old.worker().flush()
    await app.worker().flush()
    assert [each["output"] for each in (await run.result(0))["prices"]["results"]] == [5, "old"]


@pytest.mark.parametrize("kind", ["dataclass", "struct", "pydantic"])
async def test_a_new_field_that_holds_its_default_holds_up_no_job_or_step(app, open_app, kind):
    old, order = await open_app(), {"lines": [{"sku": "a", "discount": 0}], "discount": 0}

    @old.job(name="bill")
    async def old_bill(order: order_types(kind)) -> str:
        return "old"

    @app.job
    async def bill(order: order_types(kind, "discount")) -> str: ...

    await publish_checkout(old, order_types(kind))
    checkout = await publish_checkout(app, order_types(kind, "discount"))
    run, job = await checkout.dispatch({"order": order}), await app.jobs.dispatch("bill", {"order": order})
    await old.worker().flush()
    assert ((await run.status()).status, await job.result(0)) == ("completed", "old")


async def test_a_new_field_waits_even_if_it_holds_something_that_no_version_reads(app, open_app):
    old = await open_app()

    @old.job(name="bill")
    async def old_bill(cart: make_dataclass("Cart", [])) -> str:
        return "old"

    @app.job
    async def bill(cart: make_dataclass("Cart", [("order", order_types("struct"))])) -> str:
        return "new"

    job = await app.jobs.dispatch("bill", {"cart": {"order": {"lines": [], "unknown_to_all": 1}}})
    await old.worker().flush()
    await app.worker().flush()
    assert await job.result(0) == "new"


@pytest.mark.parametrize(("stays", "line"), [(True, {"sku": "a", "discount": 5}), (False, {"sku": "a"})])
async def test_a_step_is_left_to_an_earlier_version_while_a_worker_has_it(app, env, open_app, stays, line):
    returned, is_free = await open_app(), asyncio.Event()
    checkout = await publish_checkout(returned, order_types("struct", "discount"))
    await publish_checkout(app, order_types("struct"))
    await app.queues.set_rate("default", Rate(2, per=3600))

    @returned.job
    async def busy():
        await is_free.wait()

    async with returned.worker(concurrency=1) as worker:
        await reaches(await busy.dispatch(), "processing")
        run = await checkout.dispatch({"order": ORDER})
        await app.worker().flush()
        assert (await run.status()).status == "running"
        if not stays:
            worker.stop()
        is_free.set()
        await env.advance(1)
        if stays:
            await run.result(20)
    await app.worker().flush()
    assert (await run.result(0))["order"]["lines"] == [line]
