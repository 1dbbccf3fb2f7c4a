"""Small steps and shortcuts that the tests of workflows share."""

from queuety_async import Abort


def step_of(app, name, output=None, **options):
    """A step that returns `output`, or `output(state)`, and keeps the states it saw in `.calls`."""
    calls = []

    async def handler(state):
        calls.append(state)
        return output(state) if callable(output) else output

    step = app.step(name=name, **options)(handler)
    step.calls = calls
    return step


def branch_of(app, name="branch", **options):
    """A branch that doubles its item, fails on one in `.failing`, and keeps the items in `.calls`."""
    calls, failing = [], {-1, -2, -3}

    async def handler(state, item):
        calls.append(item)
        if item in failing:
            raise Abort(f"bad item {item}")
        return item * 2

    step = app.step(name=name, **options)(handler)
    step.calls, step.failing = calls, failing
    return step


async def settle(app, run, **worker_options):
    """Do all the work that there is, and return the run's status."""
    await app.worker(**worker_options).flush()
    return await run.status()


async def outcome(app, workflow, state=None, **worker_options):
    return await settle(app, await workflow.dispatch(state), **worker_options)


async def retried(app, status, **limits):
    run = app.workflows.get(status.id)
    if limits:
        await run.set_limits(**limits)
    await run.retry()
    return await settle(app, run)


def assert_stopped_by(status, budget, limit, needed):
    assert status.status == "failed"
    assert f"{budget} is {limit}, but {needed} would be needed" in status.error
