import pytest

from queuety_async.monitoring import Monitor


@pytest.fixture
async def post(mount):
    client = await mount(actions=True)

    async def post(path, status=200, **form):
        response = await client.post(path, data=form, headers={"sec-fetch-site": "same-origin"})
        assert response.status_code == status, response.text
        assert response.headers["content-type"].startswith("text/plain")
        return response.text

    return post


async def test_a_job_is_cancelled_and_retried(app, post):
    @app.job
    async def work(): ...

    job = await work.dispatch()
    assert "it is pending" in await post(f"jobs/{job.id}/retry", 409)
    for verb, status in (("cancel", "cancelled"), ("retry", "pending")):
        await post(f"jobs/{job.id}/{verb}")
        assert (await job.status()).status == status
    await post(f"jobs/{job.id}/result", 404)


async def test_a_run_is_paused_resumed_signalled_and_retried_with_a_higher_limit(app, post):
    @app.step(cost_units=2)
    async def work(state): ...

    run = await app.workflow("w").max_cost_units(3).wait_for_signal("go").then(work).then(work).dispatch({})
    path = f"workflows/{run.id}"
    await post(f"{path}/pause")
    assert (await run.status()).status == "paused"
    await post(f"{path}/resume")
    assert "not valid JSON" in await post(f"{path}/signal", 400, name="go", payload="{by: ana}")
    await post(f"{path}/signal", name=" go ", payload='{"by": "ána"}')
    await app.worker().flush()
    assert (await run.status()).status == "failed"
    await post(f"{path}/limit", name="max_cost_units", value="1,000")
    await post(f"{path}/retry")
    await app.worker().flush()
    assert await run.result(timeout=10) == {"by": "ána"}


async def test_a_machine_takes_an_event_and_is_cancelled(app, post):
    machine = await app.machine("m").state("a").on("go", "b").state("b").on("back", "a").dispatch({})
    assert "allowed are: go" in await post(f"machines/{machine.id}/signal", 409, name="back")
    await post(f"machines/{machine.id}/signal", name="go")
    await post(f"machines/{machine.id}/cancel")
    status = await machine.status()
    assert (status.current_state, status.status) == ("b", "cancelled")


async def test_a_budget_is_set_and_a_blank_returns_to_the_declared_one(app, open_app, post):
    await open_app(group_cost_budgets={"openai": 12})
    for units, status, budget in (
        (" 1,200 ", 200, 1200),
        ("1,5", 400, 1200),
        ("0", 400, 1200),
        ("", 200, 12),
    ):
        await post("budgets/set", status, kind="group", name="openai", units=units)
        assert [usage.budget for usage in await Monitor(app).budgets()] == [budget]


async def test_a_form_that_is_too_large_is_refused(post):
    assert "1 MiB" in await post("budgets/set", 413, kind="group", name="x" * 2**20)


async def test_resuming_what_a_pattern_has_paused_says_that_it_is_still_paused(post):
    await post("budgets/pause", kind="group", name="tenant:*")
    assert "paused by a pattern" in await post("budgets/resume", 409, kind="group", name="tenant:acme")
    await post("budgets/resume", kind="group", name="tenant:*")
    await post("budgets/resume", kind="group", name="tenant:acme")
