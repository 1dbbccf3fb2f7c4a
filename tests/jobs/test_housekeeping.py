from datetime import timedelta

import pytest

from queuety_async import InvalidDefinition, current


async def ids(app, **filters):
    return [status.id for status in await app.jobs.list(**filters)]


async def test_list_filters_and_pages_newest_first(app, note, doomed):
    buried = await doomed.dispatch()
    done = await note.options(queue="mail", concurrency_group="g").dispatch()
    await app.worker().flush()
    pending = await note.dispatch()
    assert await ids(app, limit=2) == [pending.id, done.id]
    assert await ids(app, before=done.id) == await ids(app, status="BURIED") == [buried.id]
    assert await ids(app, queue="mail") == await ids(app, concurrency_group="g") == [done.id]
    assert await ids(app, name="note", status="pending") == [pending.id]
    assert await ids(app, name="' OR true --") == []


async def test_a_wrong_filter_is_refused(app):
    for wrong in ({"status": "dead"}, {"limit": 0}, {"before": "9"}, {"workflow_id": "9"}, {"name": "\0"}):
        with pytest.raises(InvalidDefinition):
            await app.jobs.list(**wrong)
    for wrong in ({"status": "pending"}, {"older_than": -1}, {"queue": ""}):
        with pytest.raises(InvalidDefinition):
            await app.jobs.purge(**wrong)


async def test_retry_buried_brings_back_only_the_buried_jobs_that_match(app, doomed):
    mail, other = await doomed.options(queue="mail").dispatch(), await doomed.dispatch()
    await (await doomed.dispatch()).cancel()
    await app.worker().flush()
    assert await app.jobs.retry_buried(name="another") == 0
    assert await app.jobs.retry_buried(queue="mail") == 1
    assert await ids(app, status="pending") == [mail.id]
    assert await app.jobs.retry_buried() == 1
    assert await ids(app, status="pending") == [other.id, mail.id]


async def test_purge_removes_one_status_past_an_age(app, env, note, doomed):
    await note.dispatch()
    buried = await doomed.dispatch()
    await app.worker().flush()
    await env.advance(timedelta(hours=2))
    recent = await note.dispatch()
    await app.worker().flush()
    pending = await note.dispatch()
    assert await app.jobs.purge(older_than=timedelta(hours=1)) == 1
    assert await ids(app) == [pending.id, recent.id, buried.id]
    assert await app.jobs.purge(status="buried") == await app.jobs.purge() == 1
    assert await ids(app) == [pending.id]


async def test_purge_removes_all_that_a_job_stored_but_its_charges(app, conn):
    @app.job
    async def busy():
        context = current()
        await context.emit(1)
        await context.put_artifact("draft", 1)
        await context.checkpoint("ask", lambda: 1)
        await context.charge(1)

    stored = "SELECT (SELECT count(*) FROM chunks) + count(*) FROM attachments"
    await busy.dispatch()
    await app.worker().flush()
    assert await conn.fetchval(stored) == 3
    await app.jobs.purge()
    assert await conn.fetchval(stored) == 0
    assert await conn.fetchval("SELECT sum(amount) FROM spend_ledger") == 1


async def test_retention_removes_completed_jobs_after_seven_days_and_keeps_the_rest(app, env, note, doomed):
    done, buried = await note.dispatch(), await doomed.dispatch()
    await app.worker().flush()
    await env.advance(timedelta(days=7, minutes=-5))
    await app.worker().flush()
    assert await ids(app) == [buried.id, done.id]
    await env.advance(timedelta(minutes=5))
    await app.worker().flush()
    assert await ids(app) == [buried.id]


async def test_the_workers_of_one_app_apply_retention_once_a_minute_between_them(app, env, note):
    job = await note.dispatch()
    await app.worker().flush()
    await env.advance(timedelta(days=7, seconds=-20))
    await app.worker().flush()
    await env.advance(30)
    await app.worker().flush()
    assert await ids(app) == [job.id]
    await env.advance(30)
    await app.worker().flush()
    assert await ids(app) == []


async def test_retention_is_a_setting_and_clears_more_than_a_batch(app, env, note, open_app):
    await app.jobs.dispatch_many(map(note.bind, range(2100)))
    await app.worker().flush()
    await env.advance(timedelta(hours=2))
    await (await open_app(retention=None)).worker().flush()
    assert len(await ids(app, limit=3000)) == 2100
    await (await open_app(retention=timedelta(hours=1))).worker().flush()
    assert await ids(app) == []


async def test_a_job_that_another_waits_for_is_spared(app, env, note):
    first = await note.dispatch()
    second = await note.options(after=first, delay=timedelta(days=30)).dispatch("ran")
    await app.worker().flush()
    await env.advance(timedelta(days=8))
    await app.worker().flush()
    assert await app.jobs.purge() == 0
    await env.advance(timedelta(days=22))
    await app.worker().flush()
    assert await second.result(0) == "ran"
