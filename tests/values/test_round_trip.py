import asyncio
import dataclasses
import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from queuety_async import Queuety, current
from queuety_async.values import codec

TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from('\0\x01"\\{}$_%'))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=12,
)
AWKWARD = [
    {"z": 1, "a": 2, "": 3, "\0": "\0", "_private": {"_next_step": "x"}},
    [2**63, -(2**63) - 1, 2**64, 10**30, 10**4000 - 1, 1 - 10**4000],
    [1.0, -0.0, 5e-324, 1.7976931348623157e308, 0.1 + 0.2, 1e22, True, 1],
    r"\u0000 \ud800 queuety.now() $1 '; --" + "\u2028\U0001f600\uffff",
    "x" * 100_000,
    json.loads("[" * 120 + "]" * 120),
    *(None, False, 0, "", "null", [], {}),
]


def examples(count):
    found = []

    @settings(max_examples=count)
    @given(VALUES)
    def collect(value):
        found.append(value)

    collect()
    return AWKWARD + found


def exactly(value):
    """Unlike ==, it tells key orders apart, and 1 from 1.0 and True."""
    return json.dumps(value)


@settings(max_examples=300)
@given(VALUES)
def test_our_json_is_read_alike_by_us_and_by_the_standard_library(value):
    text = codec.encode(value, "it")
    assert exactly(codec.decode(text)) == exactly(json.loads(text)) == exactly(value)


async def test_values_come_back_unchanged_through_every_path_of_a_job(app):
    values, seen = examples(40), {}

    @app.job
    async def keep(number, value):
        context = current()
        await context.emit(value)
        await context.progress(value)
        await context.put_artifact("it", value)
        seen[number] = [
            value,
            await context.checkpoint("it", lambda: value),
            await context.get_artifact("it"),
        ]
        return value

    jobs = [await keep.dispatch(*pair) for pair in enumerate(values)]
    await app.worker().flush()
    for number, (job, value) in enumerate(zip(jobs, values, strict=True)):
        status, [chunk] = await job.status(), [chunk async for chunk in job.stream()]
        found = [*seen[number], await job.result(0), status.result, status.payload["value"], status.progress]
        found += [chunk.data, (await job.artifacts())["it"]]
        assert set(map(exactly, found)) == {exactly(value)}


async def test_arguments_come_back_unchanged_however_they_are_dispatched(app, conn):
    values, echo = examples(40), app.job(lambda value: value, name="echo")
    await app.worker().flush()
    by_sql = "SELECT dispatch('echo', $1)"
    ways = [
        await app.jobs.dispatch_many(map(echo.bind, values)),
        await app.jobs.dispatch_many(map(echo.options(delay=1e-6).bind, values)),
        await app.jobs.dispatch_many(echo.options(unique=f"{n}").bind(v) for n, v in enumerate(values)),
        await asyncio.gather(*(app.jobs.dispatch("echo", {"value": value}) for value in values)),
        [app.jobs.get(await conn.fetchval(by_sql, json.dumps({"value": value}))) for value in values],
    ]
    await app.worker().flush()
    for jobs in ways:
        assert exactly(await asyncio.gather(*(job.result(20) for job in jobs))) == exactly(values)


async def test_values_come_back_unchanged_through_every_path_of_a_run(app):
    @app.step
    async def copy(state):
        await current().put_artifact("it", state["given"])
        return {"output": state["given"], "items": [state["given"]]}

    @app.step
    async def branch(state, item):
        return {"item": item, "shared": state["given"]}

    @app.step
    async def child(state):
        return {"item again": state["item"], "inherited": state["given"]}

    flow = (
        app.workflow("flow")
        .then(copy)
        .for_each("items", branch, "branches")
        .start_workflows("items", app.workflow("child").then(child))
        .wait_for_workflows("started_workflow_ids", result_key="children")
        .wait_for_signal("go", "signal")
    )
    values = examples(25)
    runs = await app.workflows.dispatch_many(flow.bind({"given": value}) for value in values)
    for run, value in zip(runs, values, strict=True):
        await run.signal("go", {"it": value})
    await app.worker().flush()
    for run, value in zip(runs, values, strict=True):
        state, export = await run.result(0), json.loads(json.dumps(await run.export()))
        [result], [childs] = state["branches"]["results"], state["children"].values()
        found = [state["given"], state["output"], state["signal"]["it"], result["item"]]
        found += [*result["output"].values(), childs["item again"], childs["inherited"]]
        found += [(await run.artifacts())["it"], (await run.state_at(1))["output"]]
        found += [export["artifacts"]["it"], export["signals"][0]["payload"]["it"]]
        assert set(map(exactly, found)) == {exactly(value)}
        assert exactly(export["state"]) == exactly((await run.status()).state) == exactly(state)


async def test_the_keys_of_a_state_keep_their_order_and_characters(app):
    state = {"z": 1, "\0": 2, 'a"\\': 3, "é\U0001f600": 4, "": 5}
    run = await app.workflow("flow").then(app.step(lambda state: {"\0": 6, "b": 7}, name="s")).dispatch(state)
    await app.worker().flush()
    assert exactly(await run.result(0)) == exactly(state | {"\0": 6, "b": 7})


async def test_values_come_back_unchanged_through_a_machines_event(app):
    echo = app.step(lambda state, event: {"heard": event.payload["it"]}, name="echo")
    machine = app.machine("m").state("idle").on("say", "busy").state("busy").action(echo)
    machines = [await machine.dispatch({}) for _ in AWKWARD]
    for each, value in zip(machines, AWKWARD, strict=True):
        await each.send("say", {"it": value})
    await app.worker().flush()
    states = [(await each.status()).state for each in machines]
    assert exactly(states) == exactly([{"it": value, "heard": value} for value in AWKWARD])


@dataclasses.dataclass(frozen=True)
class Page:
    number: int
    size: int = 20


class Query(msgspec.Struct, frozen=True, rename="upper", tag=True):
    pages: list[Page]


def test_a_dataclass_is_stored_with_its_defaults_and_left_untouched():
    def search(page: Page, query: Query): ...

    page = msgspec.json.decode('{"number": 1}', type=Page)
    query, before = Query([page]), dict(vars(page))
    payload = Queuety().job(search).bind(page, query).payload
    whole = {"number": 1, "size": 20}
    assert msgspec.json.decode(payload) == {"page": whole, "query": {"type": "Query", "PAGES": [whole]}}
    assert vars(page) == before
    assert query.pages[0] is page
