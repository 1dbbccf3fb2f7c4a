import pytest


@pytest.fixture
def flush(app):
    """Each call makes a new worker, which has no body in memory, and so replays."""
    return lambda **options: app.worker(**options).flush()


@pytest.fixture
def made():
    """What the tests' jobs and steps were really called with, in order."""
    return []


@pytest.fixture
def note(app, made):
    @app.job(max_attempts=1)
    async def note(text: str) -> str:
        made.append(text)
        return text.upper()

    return note
