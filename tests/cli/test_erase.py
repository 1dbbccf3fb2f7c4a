async def test_erase_asks_first_and_says_what_it_removed(queuety, app):
    @app.job
    async def note(): ...

    await note.options(account="acme").dispatch()
    await note.options(tags={"user": "ana"}).dispatch()
    assert "--yes" in await queuety.refusal("erase", "--account", "acme")
    assert "--account or --tag" in await queuety.refusal("erase", "--yes")
    assert len(await app.jobs.list()) == 2

    assert "Erased 0 runs and 1 job" in (await queuety("erase", "--account", "acme", "-y")).out
    assert await queuety.json("erase", "--tag", "user=ana", "-y") == {"runs": 0, "jobs": 1, "charges": 0}
    assert await app.jobs.list() == []
