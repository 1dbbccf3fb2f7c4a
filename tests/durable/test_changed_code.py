"""A deploy in the middle of a run."""

import asyncio

import pytest

from queuety_async import InvalidPayload, current


@pytest.fixture
def deploy(open_app, made):
    """Opens an app whose function `order` is `body(jobs)`, with jobs of these names."""

    async def deploy(body, *names, version=None):
        app = await open_app()
        jobs = {}
        for name in names:

            async def job(amount: int) -> str:
                made.append(f"{current().name} {amount}")
                return made[-1]

            jobs[name] = app.job(job, name=name)

        @app.durable(version=version)
        async def order() -> object:
            return await body(**jobs)

        app.order = order
        return app

    return deploy


async def first(reserve, pay):
    await reserve(1)
    receipt = await pay(10)
    await current().wait_for_signal("ship")
    return receipt


@pytest.fixture
async def run(deploy):
    old = await deploy(first, "reserve", "pay")
    run = await old.order.dispatch()
    await old.worker().flush()
    return run


async def with_more(reserve, pay, audit):
    await audit(1)
    await current().step("log", lambda: 1)
    return await first(reserve, pay)


async def with_less(pay):
    receipt = await pay(amount=10)
    await current().wait_for_signal("ship")
    return receipt


async def with_another_amount(reserve, pay):
    await reserve(1)
    return await pay(11)


async def with_one_more_payment(reserve, pay):
    await pay(5)
    return await first(reserve, pay)


async def renamed(reserve, charge):
    return await first(reserve, charge)


@pytest.mark.parametrize(
    ("body", "names", "added"),
    [(with_more, ("reserve", "pay", "audit"), ["audit 1"]), (with_less, ("pay",), [])],
)
async def test_adding_or_removing_a_call_is_safe(deploy, made, run, body, names, added):
    new = await deploy(body, *names)
    assert await new.check_replay() == []
    await run.signal("ship")
    await new.worker().flush()
    assert await run.result(timeout=0) == "pay 10"
    assert made == ["reserve 1", "pay 10", *added]


@pytest.mark.parametrize(
    ("body", "names", "why"),
    [
        (with_another_amount, ("reserve", "pay"), "the job 'pay' ("),
        (with_one_more_payment, ("reserve", "pay"), "has inserted this call before a recorded one"),
        (renamed, ("reserve", "charge"), "where its record has the job 'pay'"),
    ],
)
async def test_a_call_that_differs_holds_the_run_until_the_old_code_is_back(
    deploy, made, run, body, names, why
):
    new = await deploy(body, *names)
    [difference] = await new.check_replay()
    assert difference.run_id == run.id
    assert why in difference.why
    await run.signal("ship")
    for _ in range(2):
        await new.worker().flush()
    [held] = await new.jobs.list(status="pending")
    assert held.attempts == 0
    assert why in held.error
    assert why in (await run.status()).error

    await (await deploy(first, "reserve", "pay")).worker().flush()
    assert await run.result(timeout=0) == "pay 10"
    assert (made, (await run.status()).error) == (["reserve 1", "pay 10"], None)


async def test_a_held_run_can_be_cancelled(deploy, made, run):
    new = await deploy(with_another_amount, "reserve", "pay")
    await run.cancel()
    await new.worker().flush()
    status = await run.status()
    assert (status.status, made) == ("cancelled", ["reserve 1", "pay 10"])
    assert "its cleanup failed" in status.error


async def test_a_run_keeps_its_version_and_waits_for_a_worker_that_has_it(deploy, run):
    new = await deploy(with_another_amount, "reserve", "pay", version="2")
    [difference] = await new.check_replay()
    assert 'no version of "order", but this app has only version "2"' in difference.why
    await run.signal("ship")
    fresh = await new.order.dispatch()
    await new.worker().flush()
    assert (await fresh.result(timeout=0), (await run.status()).status) == ("pay 11", "running")

    @new.durable(name="order")
    async def old_order() -> object:
        return await first(new.registry.handlers["reserve"], new.registry.handlers["pay"])

    await new.worker().flush()
    assert await run.result(timeout=0) == "pay 10"


@pytest.mark.parametrize(
    ("began_with", "deployed", "why", "cure"),
    [
        (
            None,
            ["2", "1"],
            'no version of "order", but {} only version "1" and version "2".',
            '"order") with no version=',
        ),
        (
            "1",
            [None],
            'version "1" of "order", but {} only the one with no version.',
            '"order", version="1")',
        ),
        ("1", ["1@b"], 'version "1" of "order", but {} only version "1@b".', '"order", version="1")'),
    ],
)
async def test_a_run_names_its_version_and_those_of_live_workers(open_app, began_with, deployed, why, cure):
    async def order() -> None:
        await current().wait_for_signal("ship")

    old, new = await open_app(), await open_app()
    run = await old.durable(version=began_with)(order).dispatch()
    await old.worker().flush()
    new.durable(name="orders")(order)
    assert "this app has no function of that name" in (await new.check_replay())[0].why
    for version in deployed:
        new.durable(version=version)(order)
    [difference] = await new.check_replay()
    assert why.format("this app has") in difference.why

    async with new.worker(), new.worker():
        assert (await run.status()).error is None
        await run.signal("ship")
        status = await run.status()
        assert why.format("live workers have") in status.error
        assert f"@app.durable(name={cure}" in status.error
        [job] = await new.jobs.list(status="pending")
        explanation = await new.jobs.get(job.id).explain()
        assert (explanation.reason, explanation.detail) == ("needs_other_code", status.error)
    assert (await run.status()).error is None
    await old.worker().flush()
    status = await run.status()
    assert (status.status, status.error) == ("completed", None)


@pytest.mark.parametrize("kind", ["job", "durable"])
@pytest.mark.parametrize("has_ended", [True, False])
async def test_the_check_gives_the_recorded_arguments_beside_the_new(open_app, kind, has_ended):
    async def deploy(second):
        app = await open_app()

        @getattr(app, kind)(queue="default" if has_ended else "unserved")
        async def pay(amount: int) -> None: ...

        @app.durable
        async def order() -> None:
            await asyncio.gather(pay(1), pay(second))
            await current().wait_for_signal("ship")

        return app, order

    old, order = await deploy(10)
    await order.dispatch()
    await old.worker(queues=["default"]).flush()
    new, _ = await deploy(11)
    [difference] = await new.check_replay()
    assert (difference.recorded_arguments, difference.arguments) == ('{"amount":10}', '{"amount":11}')


async def test_a_step_that_is_added_does_not_restart_a_timer(deploy, env):
    async def sleeper():
        await asyncio.sleep(100)

    async def with_step():
        await current().step("new", lambda: 1)
        await sleeper()

    old = await deploy(sleeper)
    run = await old.order.dispatch()
    await old.worker().flush()
    await env.advance(100)
    await (await deploy(with_step)).worker().flush()
    await run.result(timeout=0)


async def test_the_check_warns_of_a_renamed_signal(deploy, run):
    async def with_another_signal(reserve, pay):
        await reserve(1)
        await pay(10)
        await current().wait_for_signal("send")

    [warning] = await (await deploy(with_another_signal, "reserve", "pay")).check_replay()
    assert (warning.run_id, warning.is_warning) == (run.id, True)
    assert "the signal 'ship'" in warning.why


async def test_the_check_warns_of_a_renamed_step(deploy):
    def with_a_step(name):
        async def body():
            await current().step(name, lambda: 1)
            await current().wait_for_signal("ship")

        return body

    old = await deploy(with_a_step("pay"))
    run = await old.order.dispatch()
    await old.worker().flush()
    assert await old.check_replay() == []
    [warning] = await (await deploy(with_a_step("bill"))).check_replay()
    assert (warning.run_id, warning.is_warning) == (run.id, True)
    assert "the step 'pay'" in warning.why


async def test_the_check_warns_of_a_failed_run_whose_retry_would_be_held(deploy):
    async def fails(reserve, pay):
        await reserve(1)
        await pay(10)
        raise ValueError

    old = await deploy(fails, "reserve", "pay")
    run = await old.order.dispatch()
    await old.worker().flush()
    assert await old.check_replay() == []
    [warning] = await (await deploy(with_another_amount, "reserve", "pay")).check_replay()
    assert (warning.run_id, warning.is_warning) == (run.id, True)
    assert "a retry would not get on. The body calls the job 'pay'" in warning.why


async def test_a_fork_that_is_held_for_its_new_id_says_so_and_shows_the_arguments(deploy):
    async def sends_its_id(hook):
        await hook.dispatch(current().workflow_id)
        await current().wait_for_signal("ship")

    app = await deploy(sends_its_id, "hook")
    run = await app.order.dispatch()
    await app.worker().flush()
    fork = await run.fork(at=1)
    await app.worker().flush()
    assert f'They are now {{"amount":{fork.id}}}. This run is a fork' in (await fork.status()).error


@pytest.fixture
def deploy_quote(open_app, made):
    """Opens an app whose job `quote` is annotated with `kind`, and returns 5 whatever that is."""

    async def deploy(kind):
        app = await open_app()

        @app.job
        async def quote() -> kind:
            return 5

        @app.durable
        async def order() -> object:
            try:
                async with asyncio.timeout(3600):
                    price = await quote()
            except InvalidPayload:
                price = "unreadable"
                await current().step("undo", lambda: made.append("undo"))
            await current().wait_for_signal("ship")
            return price

        app.order = order
        return app

    return deploy


async def test_a_recorded_result_that_no_longer_fits_its_type_holds_the_run(deploy_quote, made):
    old = await deploy_quote(int)
    run = await old.order.dispatch()
    await old.worker().flush()
    new = await deploy_quote(str)
    [difference] = await new.check_replay()
    assert "The result of 'quote' doesn't fit" in difference.why
    await run.signal("ship")
    await new.worker().flush()
    status = await run.status()
    assert (status.status, made) == ("running", [])
    assert difference.why in status.error
    await old.worker().flush()
    assert await run.result(0) == 5


async def test_a_run_that_is_held_for_a_result_can_be_cancelled(deploy_quote, made):
    old = await deploy_quote(int)
    run = await old.order.dispatch()
    await old.worker().flush()
    await run.cancel()
    await (await deploy_quote(str)).worker().flush()
    assert ((await run.status()).status, made) == ("cancelled", [])


async def test_a_result_that_never_fitted_its_type_raises_on_every_replay(deploy_quote, made):
    app = await deploy_quote(str)
    run = await app.order.dispatch()
    await app.worker().flush()
    assert await app.check_replay() == []
    await run.signal("ship")
    await (await deploy_quote(str)).worker().flush()
    assert (await run.result(0), made) == ("unreadable", ["undo"])


async def test_a_run_whose_arguments_no_longer_fit_is_held_with_the_cure(open_app):
    old, new = await open_app(), await open_app()

    @old.durable(name="order")
    async def old_order(amount: int) -> None: ...

    @new.durable
    async def order() -> None: ...

    run = await old_order.dispatch(1)
    [difference] = await new.check_replay()
    await new.worker().flush()
    for why in (difference.why, (await run.status()).error):
        assert "`amount`" in why and "version=" in why
