"""Whatever a body does, and wherever it is interrupted, it comes to the same end and repeats no call."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from queuety_async import Queuety
from queuety_async.durable.engine.report import Failed, Stopped
from tests.durable.memory_world import World
from tests.durable.programs import Interpreter, programs

signals = st.lists(
    st.tuples(st.floats(0.01, 40), st.sampled_from("ab")), max_size=4, unique_by=lambda s: s[0]
)


def function_of(parts):
    app = Queuety()

    @app.job
    async def job(seen: str) -> int: ...

    @app.durable
    async def child(seen: str) -> int: ...

    @app.durable
    async def main() -> list:
        return await Interpreter(job, child).main(parts)

    return main


def comparable(ending):
    """A traceback has the addresses of objects in it."""
    assert not isinstance(ending, Stopped), ending
    if isinstance(ending, Failed):
        assert ending.is_cancellation, ending.error
        return "cancelled"
    return ending


@settings(max_examples=120, phases=[Phase.generate])
@given(
    st.lists(programs, min_size=1, max_size=3), st.integers(0, 999), signals, st.none() | st.floats(0.05, 30)
)
def test_an_interrupted_body_does_what_an_uninterrupted_one_does(parts, seed, signals, cancel_at):
    function = function_of(parts)
    calm = World(function, seed, signals, cancel_at)
    ending = comparable(calm.run(lambda _: False))
    assert set(calm.made.values()) <= {1}

    at_one_point = [point.__eq__ for point in range(1, calm.commits)]
    for is_interrupted in [*at_one_point, lambda _: True]:
        world = World(function, seed, signals, cancel_at)
        assert comparable(world.run(is_interrupted)) == ending
        assert world.made == calm.made
        assert world.record == calm.record
