"""Tags, `find` and `list`."""

import pytest

from queuety_async import InvalidDefinition, WorkflowState


@pytest.fixture
def waits(app):
    return app.workflow("waits").wait_for_signal("go")


async def listed(app, **filters):
    return [run.id for run in await app.workflows.list(**filters)]


async def test_tags_add_up_and_are_outside_the_hash(waits):
    tagged = waits.tags(tenant="acme", plan="free").tags(plan="pro")

    assert (await (await tagged.dispatch()).status()).tags == {"tenant": "acme", "plan": "pro"}
    assert tagged.definition_hash == waits.definition_hash
    assert (await (await waits.dispatch()).status()).tags == {}


@pytest.mark.parametrize("value", [5, None, "", "a\x00b", "x" * 256])
async def test_a_tag_is_a_short_string(waits, value):
    with pytest.raises(InvalidDefinition, match="tenant"):
        waits.tags(tenant=value)


async def test_tags_pass_to_every_kind_of_descendant(app, waits):
    @app.step
    async def spawn(state):
        await waits.tags(origin="handler").dispatch()

    middle = app.workflow("middle").start_workflows("items", waits)
    await app.workflow("root").then(spawn).run_workflow(middle).tags(tenant="acme").dispatch({"items": [1]})
    await app.worker().flush()

    assert len(await listed(app, tags={"tenant": "acme"})) == 4
    assert len(await listed(app, tags={"tenant": "acme", "origin": "handler"})) == 1


async def test_find_gives_the_run_of_a_key(app, waits):
    run = await waits.idempotency_key("order:1").dispatch()

    assert await app.workflows.find(idempotency_key="order:1") == run
    assert await app.workflows.find(idempotency_key="order:2") is None
    assert await app.machines.find(idempotency_key="order:1") is None


async def test_list_filters_newest_first(app, waits):
    awkward = "o'brien\" {} $1 %"
    first = await waits.tags(tenant=awkward).dispatch()
    second = await waits.tags(tenant="acme").dispatch()
    done = await app.workflow("ends").end().tags(tenant="acme").dispatch()

    assert await listed(app) == [done.id, second.id, first.id]
    assert await listed(app, name="waits") == [second.id, first.id]
    assert await listed(app, status=WorkflowState.COMPLETED) == [done.id]
    assert await listed(app, tags={"tenant": awkward}) == [first.id]
    assert await listed(app, tags={"tenant": "acme"}, status="waiting_for_signal") == [second.id]


async def test_list_finds_the_children_of_a_run(app, waits):
    run = await app.workflow("root").start_workflows("items", waits, "ids").dispatch({"items": [1, 2]})

    assert await listed(app, parent_id=run.id) == (await run.result(timeout=0))["ids"][::-1]


async def test_pages_have_no_gap_or_repeat_while_runs_are_added(app, waits):
    runs = await app.workflows.dispatch_many(waits.bind() for _ in range(10))
    seen = await listed(app, limit=3)
    while page := await listed(app, limit=3, before=seen[-1]):
        seen += page
        await waits.dispatch()

    assert seen == [run.id for run in reversed(runs)]


@pytest.mark.parametrize(
    ("filters", "named"),
    [({"status": "done"}, "completed"), ({"limit": 0}, "limit"), ({"parent_id": "one"}, "id of a run")],
)
async def test_a_wrong_filter_is_refused_by_name(app, filters, named):
    with pytest.raises(InvalidDefinition, match=named):
        await app.workflows.list(**filters)
