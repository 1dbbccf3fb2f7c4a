"""Retention never cuts a tree between a run that stays and a descendant that can still move."""

from datetime import timedelta

import pytest

from queuety_async import Abort


async def chain(app, leaf, links, top_waits=False):
    """The root of `links` completed runs, each the parent of the next, above `leaf`."""
    flow = leaf
    for level in range(links):
        flow = app.workflow(f"link {level}").start_workflows(f"items {level}", flow)
    flow = flow.wait_for_signal("go") if top_waits else flow
    root = await flow.dispatch({f"items {level}": [1] for level in range(links)})
    await app.worker().flush()
    return root


async def the_leaf(app):
    [leaf] = await app.workflows.list(name="leaf")
    return app.workflows.get(leaf.id)


@pytest.fixture(params=["retention", "purge"])
def sweep(request, app, env):
    async def sweep():
        await env.advance(timedelta(days=8))
        await (app.workflows.purge() if request.param == "purge" else app.worker().flush())

    return sweep


@pytest.mark.parametrize("links", [4, 30])
async def test_an_ended_root_can_still_cancel_a_live_run_far_below_it(app, sweep, links):
    root = await chain(app, app.workflow("leaf").wait_for_signal("go"), links)
    await sweep()
    await root.cancel(descendants=True)
    assert (await (await the_leaf(app)).status()).status == "cancelled"


@pytest.mark.parametrize("is_failed", [False, True])
async def test_a_run_that_stays_keeps_its_links_to_any_depth(app, sweep, is_failed):
    @app.step
    async def check(state):
        if is_failed:
            raise Abort("not yet")

    root = await chain(app, app.workflow("leaf").then(check).wait_for_signal("go"), 13, top_waits=True)
    await root.cancel()
    await sweep()

    leaf = await the_leaf(app)
    if is_failed:
        await leaf.retry()
    await root.cancel(descendants=True)
    assert (await leaf.status()).status == "cancelled"


async def test_an_endless_chain_of_runs_keeps_only_its_root_and_its_newest_links(app, sweep):
    await chain(app, app.workflow("leaf").wait_for_signal("go"), 20)
    await sweep()
    kept = {run.name for run in await app.workflows.list()}
    assert kept == {"link 19", *(f"link {level}" for level in range(8)), "leaf"}


async def test_a_long_chain_that_has_ended_goes_in_one_sweep(app, sweep):
    await chain(app, app.workflow("leaf").end(), 20)
    await sweep()
    assert await app.workflows.list() == []
