"""A key never gives one account the work of another."""

import pytest

from queuety_async import Debounce, InvalidTransition, current


async def test_each_account_gets_its_own_unique_job(app):
    @app.job
    async def report() -> str | None:
        return current().account

    once = report.options(unique=True)
    with app.acting_for("a"):
        first = await once.dispatch()
    calls = [once.options(account=name).bind() for name in "abb"]
    again, second, repeated, nobodys = await app.jobs.dispatch_many([*calls, once.bind()])
    assert (again, repeated) == (first, second)
    await app.worker().flush()
    assert [await job.result() for job in (first, second, nobodys)] == ["a", "b", None]


async def test_one_accounts_edit_neither_replaces_nor_delays_anothers(app, env):
    ran = []

    @app.job(debounce=Debounce(30, key="index"))
    async def reindex(edit: int):
        ran.append((current().account, edit))

    await reindex.options(account="a").dispatch(1)
    await reindex.options(account="b").dispatch(2)
    await env.advance(20)
    await reindex.options(account="a").dispatch(3)
    await env.advance(15)
    await app.worker().flush()
    assert ran == [("b", 2)]
    await env.advance(15)
    await app.worker().flush()
    assert ran == [("b", 2), ("a", 3)]


@pytest.mark.parametrize("account", ["tenant:{tenant}", "tenant:a"])
async def test_sql_makes_the_same_keys(app, conn, account):
    @app.job(debounce=Debounce(30, key="index"), account=account, concurrency_group="{tenant}")
    async def reindex(tenant: str): ...

    await app.worker().flush()
    from_sql = await conn.fetchval("SELECT dispatch('reindex', $1::text)", '{"tenant": "a"}')
    assert (await reindex.dispatch("a")).id == from_sql
    assert (await reindex.options(account="tenant:b").dispatch("b")).id != from_sql


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("kind", ["function", "definition"])
async def test_an_idempotency_key_of_another_accounts_run_is_refused(app, kind, is_deleted):
    @app.durable
    async def function() -> None: ...

    keyed = function.options(idempotency_key="k")
    if kind == "definition":
        keyed = app.workflow("definition").delay(0).idempotency_key("k")
    with app.acting_for("a"):
        run = await keyed.dispatch()
        await app.worker().flush()
        if is_deleted:
            await run.delete()
        assert (await keyed.dispatch()).id == run.id
    with app.acting_for("b"):
        with pytest.raises(InvalidTransition, match="'k' belongs to a run of another account than 'b'"):
            await keyed.dispatch()
        with pytest.raises(InvalidTransition, match="another account"):
            await app.workflows.dispatch_many([keyed.bind()])
    assert (await keyed.dispatch()).id == run.id
