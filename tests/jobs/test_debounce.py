"""A debounced job runs once its key has been quiet, with the last arguments."""

import asyncio

import pytest

from queuety_async import Abort, Debounce, InvalidDefinition
from tests.support.waiting import eventually


@pytest.fixture
def reindex(app, ran):
    @app.job(debounce=Debounce(30, key="doc:{doc}", max_wait=100))
    async def reindex(doc: int, revision: int) -> int:
        ran.append((doc, revision))
        return revision

    return reindex


async def test_it_runs_once_the_key_has_been_quiet_with_the_last_arguments(app, env, reindex, ran):
    first = await reindex.dispatch(1, 1)
    await reindex.dispatch(2, 1)
    await env.advance(20)
    assert await app.worker().flush() == 0
    assert (await reindex.dispatch(1, 2)).id == first.id
    await env.advance(20)
    await app.worker().flush()
    assert ran == [(2, 1)]
    why = await first.explain()
    assert (why.reason, (await first.status()).status) == ("debounce", "scheduled")
    assert 5 < (why.until - await env.now()).total_seconds() <= 10
    await env.advance(10)
    await app.worker().flush()
    assert (ran, await first.result()) == ([(2, 1), (1, 2)], 2)


async def test_max_wait_bounds_a_key_that_is_never_quiet(app, env, reindex, ran):
    for revision in range(6):
        await reindex.dispatch(1, revision)
        await env.advance(21)
        await app.worker().flush()
    assert ran == [(1, 4)]


@pytest.mark.parametrize("first_run", ["completes", "is buried"])
async def test_dispatches_while_it_runs_make_one_more_run_after_it(app, ran, first_run):
    may_end = asyncio.Event()

    @app.job(debounce=Debounce(0.01, key="k"))
    async def work(revision: int):
        ran.append(revision)
        await may_end.wait()
        if revision == 0 and first_run == "is buried":
            raise Abort("broken")

    async with app.worker():
        running = await work.dispatch(0)
        await eventually(lambda: ran)
        again = [await work.dispatch(revision) for revision in (1, 2, 3)]
        assert len({job.id for job in again} - {running.id}) == 1

        async def waits_for_the_first():
            return (await again[0].explain()).reason == "ordered"

        await eventually(waits_for_the_first)
        may_end.set()
        await again[0].result(10)
    assert ran == [0, 3]


async def test_the_last_of_many_concurrent_edits_is_never_lost(app, open_app):
    seen, running = {}, set()

    @app.job(debounce=Debounce(0.002, key="{doc}", max_wait=0.005))
    async def work(doc: int, revision: int):
        assert doc not in running and revision > seen.get(doc, -1)
        running.add(doc)
        await asyncio.sleep(0.003)
        seen[doc] = revision
        running.remove(doc)

    async def edit(through, doc):
        for revision in range(40):
            await through.jobs.dispatch("work", {"doc": doc, "revision": revision})

    async with app.worker(), app.worker():
        other = await open_app()
        await asyncio.gather(*(edit(other if doc % 2 else app, doc) for doc in range(8)))
        await eventually(lambda: seen == dict.fromkeys(range(8), 39))
    assert all(job.error is None for job in await app.jobs.list(limit=1000))


async def test_the_key_defaults_to_the_arguments_also_from_sql(app, env, conn, ran):
    @app.job(debounce=Debounce(30), concurrency_group="tenant:{tenant}")
    async def work(tenant: str, filters: dict, full: bool = False):
        ran.append(tenant)

    await app.worker().flush()
    payload = '{"full": false, "filters": {"b": [1, "é\\n"], "aa": null}, "tenant": "a"}'
    from_sql = await conn.fetchval("SELECT dispatch('work', $1::text)", payload)
    assert (await work.dispatch("a", {"aa": None, "b": [1, "é\n"]})).id == from_sql
    assert await conn.fetchval("SELECT dispatch('work', $1::text)", payload) == from_sql
    await work.dispatch("b", {})
    assert await app.worker().flush() == 0
    await env.advance(30)
    await app.worker().flush()
    assert sorted(ran) == ["a", "b"]


async def test_one_dispatch_many_keeps_the_last_of_each_key(app, env, reindex, ran):
    jobs = await app.jobs.dispatch_many(reindex.bind(n % 2, n) for n in range(6))
    assert [job.id for job in jobs] == [jobs[0].id, jobs[1].id] * 3
    await env.advance(30)
    await app.worker().flush()
    assert sorted(ran) == [(0, 4), (1, 5)]


async def test_the_last_arguments_decide_what_it_uses(app, env):
    @app.job(debounce=Debounce(1, key="k"), uses={"{group}": 1})
    async def work(group: str): ...

    await app.groups.pause("held")
    await work.dispatch("free")
    job = await work.dispatch("held")
    await env.advance(1)
    assert await app.worker().flush() == 0
    assert (await job.explain()).scope == "group:held"


async def test_a_rollback_undoes_its_edit_and_an_open_transaction_holds_up_no_other_key(
    app, env, conn, reindex, ran
):
    await reindex.dispatch(1, 1)
    await conn.execute("BEGIN")
    await reindex.options(connection=conn).dispatch(1, 2)
    await reindex.options(connection=conn).dispatch(2, 2)
    behind = asyncio.ensure_future(reindex.dispatch(2, 3))
    await asyncio.wait_for(reindex.dispatch(3, 1), 5)
    await conn.execute("ROLLBACK")
    await behind
    await env.advance(30)
    await app.worker().flush()
    assert sorted(ran) == [(1, 1), (2, 3), (3, 1)]


async def test_a_durable_function_can_dispatch_it(app, env, reindex, ran):
    @app.durable
    async def body() -> int:
        await reindex.dispatch(1, 1)
        return await (await reindex.dispatch(1, 2)).result()

    run = await body.dispatch()
    await app.worker().flush()
    await env.advance(30)
    await app.worker().flush()
    assert (await run.result(1), ran) == (2, [(1, 2)])


def test_what_makes_no_sense_is_refused_by_name(app, reindex):
    for option in ({"unique": True}, {"delay": 5}, {"after": 1}, {"ordered_by": "k"}):
        with pytest.raises(InvalidDefinition, match=f"debounce.*{min(option)}"):
            reindex.options(**option)
    for declare, problem in [
        (lambda: reindex.options(debounce=30), "must be a Debounce"),
        (lambda: reindex.options(debounce=Debounce(1, key="{nobody}")), "nobody"),
        (lambda: Debounce(0), "seconds"),
        (lambda: Debounce(60, max_wait=30), "max_wait"),
    ]:
        with pytest.raises(InvalidDefinition, match=problem):
            declare()


async def test_past_max_wait_further_dispatches_do_not_send_it_to_the_back_of_a_backlog(
    app, env, reindex, ran
):
    await app.queues.pause("default")
    await reindex.dispatch(1, 1)
    await env.advance(100)
    await app.worker().flush()
    await reindex.dispatch(2, 1)
    await env.advance(30)
    await app.worker().flush()
    await reindex.dispatch(1, 2)
    await app.queues.resume("default")
    await app.worker(concurrency=1).flush()
    assert ran == [(1, 2), (2, 1)]


async def test_a_shorter_quiet_time_replaces_the_longer_one(app, reindex):
    async with app.worker():
        job = await reindex.dispatch(1, 1)
        await reindex.options(debounce=Debounce(0.01, key="doc:{doc}")).dispatch(1, 2)
        assert await job.result(10) == 2


async def test_a_durable_function_that_calls_it_is_refused_by_name(app, reindex):
    @app.durable
    async def body() -> int:
        return await reindex(1, 1)

    run = await body.dispatch()
    await app.worker().flush()
    assert "debounce=" in (await run.status()).error
