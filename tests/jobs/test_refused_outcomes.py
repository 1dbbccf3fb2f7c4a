from tests.support.waiting import eventually, reaches


async def test_an_outcome_that_the_database_refuses_buries_only_its_job_and_calls_the_hook(app, note, conn):
    alerts = []
    note.on_buried(lambda job: alerts.append(job.id))
    await conn.execute("""ALTER TABLE finished_jobs ADD CHECK (result <> '"bad"')""")
    before, bad, after = await app.jobs.dispatch_many(map(note.bind, ["before", "bad", "after"]))
    async with app.worker():
        assert "can't be stored" in (await reaches(bad, "buried")).error
        assert [await before.result(20), await after.result(20)] == ["before", "after"]
        assert await eventually(lambda: alerts) == [bad.id]
