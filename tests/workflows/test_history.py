"""The timeline, earlier states, forks and the export."""

import json
from pathlib import Path

import pytest

from queuety_async import Abort, InvalidDefinition, NotFound, current

GOLDEN = Path(__file__).parent / "golden" / "export.json"


@pytest.fixture
def count(app):
    @app.step(cost_units=2)
    async def count(state):
        await current().charge(10)
        return {"n": state.get("n", 0) + 1}

    return count


async def finished(app, flow, state=None):
    run = await flow.dispatch(state)
    await app.worker().flush()
    return run


async def test_the_timeline_numbers_the_transitions_among_all_that_happened(app, count):
    run = await finished(app, app.workflow("flow").then(count).wait_for_signal("go", "reply"), {"n": 5})
    await run.signal("go", {"by": "ana"})

    timeline = await run.timeline()
    assert [(entry.number, entry.kind, entry.step_name, entry.output) for entry in timeline] == [
        (None, "started", None, {"n": 5}),
        (1, "transition", "count", {"n": 6}),
        (None, "signal", "go", None),
        (2, "transition", "go", {"reply": {"by": "ana"}}),
        (None, "completed", None, None),
    ]
    assert [entry.at for entry in timeline] == sorted(entry.at for entry in timeline)


async def test_an_output_that_was_too_large_to_merge_stays_in_the_timeline_only(app):
    write = app.step(lambda state: {"text": "x" * 100}, name="write")
    run = await finished(app, app.workflow("flow").max_state_bytes(50).then(write))

    last = (await run.timeline())[-1]
    assert (last.kind, last.output) == ("failed", {"text": "x" * 100})
    assert await (await run.fork()).state_at(0) == {}


async def test_state_at_is_the_state_after_each_transition(app, count):
    flow = app.workflow("flow").then(count).then(count, forget=["secret"]).then(count)
    run = await finished(app, flow, {"secret": 1})

    states = [await run.state_at(number) for number in range(4)]
    assert states == [{"secret": 1}, {"secret": 1, "n": 1}, {"n": 2}, {"n": 3}]
    with pytest.raises(NotFound, match="no transition 4"):
        await run.state_at(4)
    with pytest.raises(InvalidDefinition):
        await run.state_at(-1)


async def test_the_past_keeps_awkward_values_and_the_order_of_keys(app):
    odd = {"z": "\x00", "a\x00": 2**80, "m": [0.1, 1e300, "\U0001f600"]}
    run = await finished(app, app.workflow("flow").then(app.step(lambda state: odd, name="odd")))

    fork = await run.fork()
    for found in (
        await run.state_at(1),
        (await run.timeline())[1].output,
        (await run.export())["state"],
        await fork.result(timeout=0),
    ):
        assert list(found.items()) == list(odd.items())


async def test_an_unknown_run_has_no_past(app):
    run = app.workflows.get(404)
    for call in (run.timeline, run.export, run.fork, run.artifacts, run.delete, lambda: run.state_at(0)):
        with pytest.raises(NotFound, match="404"):
            await call()


async def test_a_fork_goes_on_from_a_transition_with_the_counters_as_they_were(app, count):
    flow = app.workflow("flow").version("v1").then(count).then(count).then(count)
    run = await finished(app, flow.tags(tenant="acme").idempotency_key("once"))
    before = await run.export()

    fork = await run.fork(at=2)
    status = await fork.status()
    assert (fork.created, status.state, status.current_step_name) == (True, {"n": 2}, "count_3")
    assert (status.budget.transitions, status.budget.cost_units, status.budget.spend) == (2, 4, 0)
    assert (status.definition_hash, status.tags) == (flow.definition_hash, {"tenant": "acme"})
    assert status.idempotency_key is None
    assert await app.worker().flush() == 1
    assert await fork.result(timeout=0) == {"n": 3}
    assert await run.export() == before


async def test_a_fork_at_zero_starts_over(app, count):
    run = await finished(app, app.workflow("flow").then(count).then(count), {"n": 5})
    fork = await run.fork(at=0)

    assert await app.worker().flush() == 2
    assert await fork.result(timeout=0) == {"n": 7}
    assert (await fork.status()).budget == (await run.status()).budget


@pytest.mark.parametrize(("at", "n"), [(None, 1), (0, 1), (1, 1), (2, 2)])
async def test_a_fork_can_be_forked(app, count, at, n):
    run = await finished(app, app.workflow("flow").then(count).then(count).then(count))
    fork = await run.fork(at=1)
    if at is not None:
        await app.worker().flush()
        assert await fork.state_at(at) == {"n": n}

    status = await (await fork.fork(at)).status()
    assert (status.state, status.current_step) == ({"n": n}, n)
    assert (status.budget.transitions, status.budget.spend) == (n, 0)


async def test_a_fork_keeps_the_count_of_a_loop(app, count):
    flow = app.workflow("flow").then(count).repeat_until("count", "never", max_iterations=2)
    fork = await (await finished(app, flow)).fork(at=4)

    assert await app.worker().flush() == 1
    assert "max_iterations" in (await fork.status()).error


async def test_a_fork_is_no_way_round_a_lowered_limit(app, count):
    run = await app.workflow("flow").max_cost_units(100).then(count).then(count).dispatch()
    await run.set_limits(max_cost_units=3)
    await app.worker().flush()

    assert "max_cost_units is 3" in (await (await run.fork()).status()).error


async def test_a_fork_undoes_only_its_own_steps(app, count):
    undone = []
    undo = app.step(lambda state: undone.append(current().step_name), name="undo")
    flow = app.workflow("flow").then(count, compensate=undo).then(count, compensate=undo)
    fork = await (await finished(app, flow)).fork(at=1)
    await fork.cancel()
    await app.worker().flush()

    assert undone == ["count_2"]


def timeless(value):
    if isinstance(value, list):
        return [timeless(member) for member in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "<time>" if member and (key == "at" or key.endswith("_at")) else timeless(member)
        for key, member in value.items()
    }


async def test_the_export_is_one_json_document_of_a_fixed_shape(app):
    @app.step(cost_units=2)
    async def draft(state):
        await current().charge(40)
        await current().put_artifact("notes", ["short", "kind"])
        return {"text": "Hello"}

    @app.step
    async def publish(state):
        raise Abort("the site is down")

    flow = app.workflow("post").version("post.v1").max_cost_units(10).tags(tenant="acme")
    flow = flow.then(draft).wait_for_signal("approval", "review").then(publish).idempotency_key("post:1")
    run = await finished(app, flow, {"topic": "greetings"})
    await run.signal("comment", {"text": "nice"})
    await run.signal("approval", {"by": "ana"}, idempotency_key="click:1")
    await app.worker().flush()

    assert json.dumps(timeless(await run.export()), indent=2) + "\n" == GOLDEN.read_text()
