import pytest


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    """A job that appends its argument to `ran`, and returns it."""

    @app.job
    async def note(value=None):
        ran.append(value)
        return value

    return note


@pytest.fixture
def doomed(app):
    """A job that is buried on its first attempt."""

    @app.job(max_attempts=1)
    async def doomed():
        raise RuntimeError("no luck")

    return doomed
