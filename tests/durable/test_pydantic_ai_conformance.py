"""pydantic-ai's own tests of a durable engine. Every cell is `supported`."""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from queuety_async import WorkflowFailed
from queuety_async.integrations.pydantic_ai import QueuetyDurability


class Engine:
    name = "Queuety"

    def __init__(self, app):
        self.app = app
        self.agent = None

        @app.durable
        async def run_agent(prompt: str) -> str:
            return (await self.agent.run(prompt)).output

        self.function = run_agent

    def durability(self):
        return QueuetyDurability(model_steps={"backoff": [0]})

    async def run(self, agent, prompt):
        self.agent = agent
        return await self._finished(await self.function.dispatch(prompt))

    async def recover(self, run, *, after=None):
        """A fork replays the record on a worker that has never seen it, as after a crash."""
        source = self.app.workflows.get(int(run.id))
        at = None if after is None else (await self._steps(source))[after - 1].number
        return await self._finished(await source.fork(at))

    async def _finished(self, run):
        async with self.app.worker():
            try:
                output = await run.result(timeout=30)
            except WorkflowFailed as error:
                output = error
        units = [entry.step_name.partition("__")[2] for entry in await self._steps(run)]
        return EngineRun(str(run.id), output, units)

    async def _steps(self, run):
        return [
            entry for entry in await run.timeline() if entry.kind == "transition" and "__" in entry.step_name
        ]


# The suite marks itself for anyio's plugin, which would run it on another loop than the app's fixtures.
DurableEngineSuite.pytestmark = []


@pytest.mark.slow
@pytest.mark.frameworks
class TestQueuety(DurableEngineSuite):
    @pytest.fixture
    def engine(self, app):
        # The suite keeps what a body observes in globals, which a second copy of the body would add to.
        app.registry.replays_as_it_goes = False
        return Engine(app)
