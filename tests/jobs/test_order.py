from datetime import timedelta, timezone


async def test_jobs_of_one_priority_run_oldest_first(app, note, ran):
    for n in range(10):
        await note.dispatch(n)
    await app.worker(concurrency=1).flush()
    assert ran == list(range(10))


async def test_oldest_first_holds_across_the_handlers_of_a_group(app, note, ran):
    @app.job
    async def other(value):
        ran.append(value)

    for n, job in enumerate([note, note, other, note, other, other, note]):
        await job.options(concurrency_group="g").dispatch(n)
    await app.worker(concurrency=1).flush()
    assert ran == list(range(7))


async def test_higher_priority_runs_first(app, note, ran):
    for priority in ("low", "normal", "urgent", "high"):
        await note.options(priority=priority).dispatch(priority)
    await app.worker(concurrency=1).flush()
    assert ran == ["urgent", "high", "normal", "low"]


async def test_a_worker_serves_its_queues_strictly_in_order_and_no_others(app, note, ran):
    for queue, priority in [("a", "urgent"), ("b", "low"), ("c", "urgent")] * 2:
        await note.options(queue=queue, priority=priority).dispatch(queue)
    await app.worker(queues=["b", "a"], concurrency=1).flush()
    assert ran == ["b", "b", "a", "a"]


async def test_a_worker_given_no_queues_serves_them_in_turn(app, note, ran):
    await app.jobs.dispatch_many(note.options(queue=queue).bind(queue) for queue in "aaabbbccc")
    await app.worker(concurrency=1).flush()
    assert [sorted(ran[n : n + 3]) for n in (0, 3, 6)] == [["a", "b", "c"]] * 3


async def test_groups_take_turns(app, note, ran):
    await app.jobs.dispatch_many(note.options(concurrency_group=group).bind(group) for group in "aaaaaabb")
    await app.worker(concurrency=1).flush()
    assert sorted(ran[:4]) == ["a", "a", "b", "b"]


async def test_a_job_with_no_handler_here_waits_and_delays_nothing(app, note, open_app):
    foreign = await (await open_app()).job(lambda: None, name="foreign", priority="urgent").dispatch()
    await note.dispatch()
    assert await app.worker(concurrency=1).flush() == 1
    status = await foreign.status()
    assert (status.status, status.attempts) == ("pending", 0)


async def test_a_delayed_job_runs_when_due_and_not_before(app, env, note, ran):
    now = (await env.now()).astimezone(timezone(timedelta(hours=-9)))
    job = await note.options(delay=timedelta(hours=1)).dispatch("delay")
    await note.options(run_at=now + timedelta(hours=2)).dispatch("run_at")
    await note.options(run_at=now - timedelta(days=1)).dispatch("past")
    await env.advance(timedelta(minutes=59))
    await app.worker().flush()
    assert (ran, (await job.status()).status) == (["past"], "scheduled")
    await env.advance(timedelta(minutes=1))
    await app.worker().flush()
    assert ran == ["past", "delay"]
    await env.advance(timedelta(hours=1))
    await app.worker().flush()
    assert ran == ["past", "delay", "run_at"]


async def test_jobs_that_fall_due_together_run_in_the_order_of_their_times(app, env, note, ran):
    for minutes in (3, 1, 4, 2):
        await note.options(delay=minutes * 60).dispatch(minutes)
    await env.advance(300)
    await app.worker(concurrency=1).flush()
    assert ran == [1, 2, 3, 4]


async def test_a_running_worker_wakes_for_a_delay(app, note):
    async with app.worker():
        job = await note.options(delay=0.1).dispatch()
        await job.result(20)
    status = await job.status()
    assert status.started_at - status.created_at >= timedelta(seconds=0.1)


async def test_hundreds_of_groups_each_start_one_job_before_any_starts_many(app):
    started = []

    @app.job(concurrency_group="tenant:{tenant}", memory_mb=1)
    async def work(tenant: int):
        started.append(tenant)

    await app.jobs.dispatch_many(work.bind(n // 3) for n in range(1500))
    await app.worker().flush()
    # Two claims of 50 hold second jobs: the first, which sees few groups, and the one that wraps around.
    assert len(set(started[:600])) == 500
