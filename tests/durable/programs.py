"""Random bodies. Every value that one sees goes into its later calls, and into its result."""

import asyncio

import anyio
from hypothesis import strategies as st

from queuety_async import JobFailed, WorkflowFailed, current

FAILURES = (JobFailed, WorkflowFailed, ValueError, ExceptionGroup)
GROUPS = ("in turn", "gather", "task group", "race", "as_completed", "semaphore", "anyio group", "queue")
WRAPPERS = ("timeout", "wait_for", "move_on_after", "catch", "finally")

leaves = st.sampled_from(["job", "equal job", "step", "child", "sleep", "signal", "job", "step", "raise"])
programs = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(GROUPS), st.lists(inner, min_size=2, max_size=4))
        | st.tuples(st.sampled_from(WRAPPERS), inner)
    ),
    max_leaves=14,
)


class Interpreter:
    def __init__(self, job, child, scale=1.0):
        self.job, self.child, self.scale = job, child, scale
        self.seen = []
        self.turns = {name: asyncio.Lock() for name in "ab"}

    async def main(self, parts):
        for part in parts:
            await self.run(("catch", part))
        return self.seen

    async def run(self, program):
        value = await (self.leaf(program) if isinstance(program, str) else self.compound(*program))
        self.seen.append(value)
        return len(self.seen)

    async def leaf(self, kind):
        match kind:
            case "job":
                return await self.job(repr(self.seen))
            case "equal job":
                return await self.job("")
            case "step":
                return await current().step("step", lambda: 7)
            case "child":
                return await self.child(repr(self.seen))
            case "sleep":
                await asyncio.sleep((1 + len(self.seen) % 3) * self.scale)
                return "slept"
            case "signal":
                name = "ab"[len(self.seen) % 2]
                async with asyncio.timeout(30 * self.scale), self.turns[name]:
                    return await current().wait_for_signal(name)
        raise ValueError(len(self.seen))

    async def compound(self, kind, inner):
        if kind in GROUPS:
            return await self.group(kind, inner)
        match kind:
            case "timeout":
                async with asyncio.timeout(4 * self.scale):
                    return await self.run(inner)
            case "wait_for":
                return await asyncio.wait_for(self.run(inner), 6 * self.scale)
            case "move_on_after":
                with anyio.move_on_after(5 * self.scale):
                    return await self.run(inner)
                return "moved on"
            case "catch":
                try:
                    return await self.run(inner)
                except (*FAILURES, TimeoutError) as error:
                    return type(error).__name__
        try:
            return await self.run(inner)
        finally:
            await self.job(f"undo {self.seen}")

    async def group(self, kind, parts):
        match kind:
            case "in turn":
                return [await self.run(part) for part in parts]
            case "gather":
                return await asyncio.gather(*(self.run(("catch", part)) for part in parts))
            case "task group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self.run(part)) for part in parts]
                return [task.result() for task in tasks]
            case "race":
                tasks = [asyncio.create_task(self.run(("catch", part))) for part in parts]
                done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in pending:
                    task.cancel()
                return [tasks.index(task) for task in (*done, *pending)]
            case "as_completed":
                return [await each for each in asyncio.as_completed([self.run(("catch", p)) for p in parts])]
            case "semaphore":
                return await asyncio.gather(*self.two_at_a_time(parts))
            case "queue":
                queue = asyncio.Queue()
                for part in parts:
                    asyncio.create_task(self.run(("catch", part))).add_done_callback(queue.put_nowait)
                return [(await queue.get()).cancelled() for _ in parts]
        async with anyio.create_task_group() as group:
            for part in parts:
                group.start_soon(self.run, part)
        return "joined"

    def two_at_a_time(self, parts):
        turns = asyncio.Semaphore(2)

        async def limited(part):
            async with turns:
                return await self.run(("catch", part))

        return map(limited, parts)
