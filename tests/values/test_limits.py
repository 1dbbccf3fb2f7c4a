import dataclasses
import json
import resource
import sys
from contextlib import contextmanager
from typing import Any

import psutil
import pydantic
import pytest

from queuety_async import (
    InvalidDefinition,
    InvalidPayload,
    JobFailed,
    Queuety,
    WorkflowFailed,
    current,
    testing,
)

MIB = 2**20
LARGEST = 64 * MIB


@dataclasses.dataclass
class Pair:
    left: Any
    right: Any


class Model(pydantic.BaseModel):
    left: Any
    right: Any


@contextmanager
def memory_capped(more=512 * MIB):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on the address space")
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def doubled(join):
    value = 0
    for _ in range(100):
        value = join(value, value)
    return value


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def bind(**arguments):
    return Queuety().job(lambda **arguments: None).bind(**arguments)


EXPANDING = {
    "lists": lambda: doubled(lambda left, right: [left, right]),
    "dicts": lambda: doubled(lambda left, right: {"l": left, "r": right}),
    "dataclasses": lambda: doubled(Pair),
    "models": lambda: doubled(lambda left, right: Model(left=left, right=right)),
    "one string": lambda: ["x" * MIB] * 100_000,
    "one key": lambda: [{"x" * MIB: n} for n in range(3)] * 100_000,
    "one integer": lambda: [10**3999] * 1_000_000,
    "one row": lambda: [[0] * 1000] * 1_000_000,
}


@pytest.mark.parametrize("shape", EXPANDING)
def test_a_value_that_expands_through_shared_references_is_refused_without_expanding(shape):
    with memory_capped(), pytest.raises(InvalidPayload, match="64 MiB"):
        bind(value=EXPANDING[shape]())


@pytest.mark.parametrize("key", [int, str])
def test_a_huge_dict_is_refused_without_a_python_call_for_each_member(key):
    huge, calls = dict.fromkeys(map(key, range(100_000)), "x" * 700), []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        with pytest.raises(InvalidPayload, match="64 MiB"):
            bind(value=huge)
    finally:
        sys.setprofile(None)
    assert len(calls) < 20_000


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"7": 0}, "keys 7 and '7'"),
        ({5000: float("nan")}, r"\[5000\], JSON has no nan"),
        ({10**4000: 0}, "4000"),
    ],
)
def test_a_long_dict_is_checked_as_closely_as_a_short_one(extra, cause):
    with pytest.raises(InvalidPayload, match=cause):
        bind(value=dict.fromkeys(range(3000), 0) | extra)


def test_many_arguments_that_share_one_value_are_refused_without_expanding():
    with memory_capped(), pytest.raises(InvalidPayload, match="64 MiB"):
        bind(**dict.fromkeys(map(str, range(10_000)), "x" * MIB))


@pytest.mark.parametrize("option", ["queue", "priority", "timeout", "cost_units"])
def test_the_message_about_a_huge_wrong_option_is_short(option):
    with memory_capped(), pytest.raises(InvalidDefinition, match=r"^.{1,300}$"):
        Queuety().job(lambda: None, **{option: EXPANDING["lists"]()})


def test_a_payload_may_reach_64_mib_of_utf8_but_not_pass_it():
    room = LARGEST - len('{"v":""}')
    with memory_capped():
        assert len(bind(v="x" * room).payload) == LARGEST
        for text in ("x" * (room + 1), "\0" * (room // 6 + 1), "é" * (room // 2 + 1)):
            with pytest.raises(InvalidPayload, match="64 MiB"):
                bind(v=text)


async def test_a_state_or_an_artifact_past_64_mib_is_refused():
    text = "x" * (LARGEST - 1)
    with memory_capped(), testing.context():
        with pytest.raises(InvalidPayload, match="64 MiB"):
            await current().put_artifact("it", text)
        with pytest.raises(InvalidPayload, match="64 MiB"):
            Queuety().workflow("flow").delay(1).bind({"it": text})


async def test_a_result_past_64_mib_buries_its_job(app):
    job = await app.job(lambda: "x" * (LARGEST - 1), name="big").dispatch()
    await app.worker().flush()
    with pytest.raises(JobFailed, match="64 MiB"):
        await job.result(0)


@pytest.mark.slow
@pytest.mark.parametrize("character", ["x", '"'])
async def test_the_largest_payload_and_result_make_the_whole_trip(app, character):
    text = character * ((LARGEST - len('{"v":""}')) // (len(json.dumps(character)) - 2))
    job = await app.job(lambda v: v, name="echo").options(delay=1e-6).dispatch(text)
    await app.worker().flush()
    assert (await job.result(60) == text) is True


@pytest.mark.slow
async def test_a_state_that_grows_past_64_mib_fails_its_run(app):
    grow = app.step(lambda state: {"more": "x" * (LARGEST // 2)}, name="grow")
    run = await app.workflow("flow").then(grow).dispatch({"half": "x" * (LARGEST // 2)})
    await app.worker().flush()
    with pytest.raises(WorkflowFailed, match=f"{LARGEST}|{LARGEST:,}|64 MiB"):
        await run.result(0)


async def test_nesting_may_reach_128_but_not_pass_it(app):
    echo = app.job(lambda value: value, name="echo")
    job = await echo.dispatch(nested(128))
    await app.worker().flush()
    assert await job.result(0) == nested(128)
    with pytest.raises(InvalidPayload, match="128"):
        echo.bind(nested(129))


def test_a_shared_part_is_held_to_the_nesting_limit_wherever_it_stands():
    shared = ["x" * 1000, nested(126)]
    bind(value=[shared])
    with pytest.raises(InvalidPayload, match="128"):
        bind(value=[shared, [shared]])


@pytest.mark.parametrize("kind", ["for_each", "start_workflows"])
async def test_a_fan_out_past_250_000_items_fails_before_any_branch_exists(app, kind):
    step = app.step(lambda state, item=None: None, name="step")
    target = step if kind == "for_each" else app.workflow("child").then(step)
    with memory_capped():
        run = await getattr(app.workflow("flow"), kind)("items", target).dispatch({"items": [0] * 250_001})
    with pytest.raises(WorkflowFailed, match=r"250,?000"):
        await run.result(0)
    assert await app.jobs.list() == []


async def test_children_that_would_inherit_more_than_a_gib_are_refused_before_any_exists(app):
    flow = app.workflow("flow").start_workflows("items", app.workflow("child").delay(1))
    with memory_capped():
        run = await flow.dispatch({"items": [0] * 1024, "document": "x" * MIB})
    with pytest.raises(WorkflowFailed, match="inherit"):
        await run.result(0)
    assert len(await app.workflows.list()) == 1


async def test_a_name_or_key_may_have_255_characters_but_no_more(app):
    flow, job = app.workflow("flow").wait_for_signal("never"), app.job(lambda: None)
    run = await flow.dispatch({})

    async def named_job(name):
        await (
            app.job(lambda: None, name=name)
            .options(queue=name, concurrency_group=name, unique=name)
            .dispatch()
        )

    uses = [
        named_job,
        lambda name: job.options(queue=name, concurrency_group=name[::-1]).dispatch(),
        lambda name: job.options(unique=name).dispatch(),
        lambda name: app.workflow(name).delay(1).dispatch({}),
        lambda name: flow.idempotency_key(name).dispatch({}),
        lambda name: flow.tags(tenant=name).dispatch({}),
        lambda name: run.signal(name),
        lambda name: run.signal("other", idempotency_key=name),
        lambda name: app.groups.set_budget(name, 1),
    ]
    widest = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(255))
    for use in uses:
        await use(widest)
        with pytest.raises((InvalidDefinition, InvalidPayload), match="255"):
            await use(widest + "x")
    assert await app.worker().flush() == 3
