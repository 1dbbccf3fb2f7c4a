"""Random definitions under random events. A failure names its seed, which replays it."""

import json
import random
from collections import Counter
from contextlib import suppress

import pytest

from queuety_async import END, BudgetExceeded, InvalidTransition, Queuety
from queuety_async.workflows import steps
from queuety_async.workflows.engine import events
from tests.support.memory_run import MemoryRun

app = Queuety()
work = app.step(lambda state: None, name="work")
branch = app.step(lambda state, item: None, name="branch")
undo = app.step(lambda state: None, name="undo")
hook = app.step(lambda state: None, name="hook")
child = app.workflow("child").then(work)

SIGNALS = ("red", "green")
MODES = ("all", "settled", "first_success", "quorum")
LIMITS = {
    "max_transitions": (2, 14),
    "max_cost_units": (2, 25),
    "max_state_bytes": (60, 600),
    "max_for_each_items": (3, 5),
    "max_started_workflows": (2, 8),
    "max_tree_cost_units": (4, 30),
}


def random_mode(rng):
    mode = rng.choice(MODES)
    return {"mode": mode, "quorum": 2 if mode == "quorum" else None}


def random_step(rng, flow, names, position):
    name = names[position]
    job = {"name": name, "cost_units": rng.randint(0, 3), "compensate": rng.choice([undo, undo, None])}
    wait = {"name": name, "result_key": "heard"}
    if rng.random() < 0.4:
        wait |= {"timeout": 10, "on_timeout": rng.choice([None, *names])}
    loop = {"name": name, "target_step": rng.choice(names[: position or 1]), "max_iterations": 2}
    kinds = [
        *[lambda: flow.then(work, **job)] * 4,
        lambda: flow.parallel([work] * rng.randint(1, 3), **job),
        lambda: flow.for_each("items", branch, "results", **random_mode(rng), **job),
        lambda: flow.for_each("items", branch, reducer=branch, **random_mode(rng), **job),
        lambda: flow.delay(rng.choice([0, 5]), name=name),
        lambda: flow.wait_for_signal(rng.choice(SIGNALS), **wait),
        lambda: flow.wait_for_signals(SIGNALS, rng.choice(["all", "any"]), **wait),
        lambda: flow.run_workflow(rng.choice([child, child.on_cancel(hook)]), name=name),
        lambda: flow.start_workflows("items", child, "ids", name=name).wait_for_workflows(
            "ids", result_key=rng.choice([None, "ends"]), **random_mode(rng)
        ),
    ]
    if position:
        kinds += [
            lambda: flow.repeat_until(state_key="ok", **loop),
            lambda: flow.repeat_until(condition=work, **loop),
        ]
    return rng.choice(kinds)()


def random_workflow(rng):
    flow = app.workflow("random")
    for budget, (lowest, highest) in LIMITS.items():
        if rng.random() < 0.3:
            flow = getattr(flow, budget)(rng.randint(lowest, highest))
    if rng.random() < 0.2:
        flow = flow.must_complete_within(rng.randint(5, 40))
    if rng.random() < 0.4:
        flow = flow.on_failure(hook).on_cancel(hook)
    names = [f"step{position}" for position in range(rng.randint(1, 7))]
    for position in range(len(names)):
        flow = random_step(rng, flow, names, position)
    return flow.definition


class Trial:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.run = MemoryRun(random_workflow(rng), {"items": list(range(rng.randint(0, 4)))}, {})
        self.limits = dict(self.run.definition.limits)
        self.retries = self.sent = 0

    def play(self):
        acts = {
            self.end_jobs: 30, self.signal: 10, self.end_child: 10, self.run.move: 8, self.pass_time: 5,
            self.pause: 2, self.resume: 4, self.retry: 6, self.cancel: 1,
        }  # fmt: skip
        for act in self.rng.choices(list(acts), list(acts.values()), k=self.rng.randint(0, 60)):
            before, retries = self.run.status, self.retries
            act()
            if before in ("completed", "cancelled", "failed") and retries == self.retries:
                assert self.run.status == before
            self.check()
        self.drain()

    def end_jobs(self):
        """Any of the jobs, in any order, in one batch; now and then with one that was cancelled."""
        rng, run = self.rng, self.run
        jobs = rng.sample(list(run.jobs.values()), rng.randint(0, len(run.jobs)))
        finished = {job.id for job, _ in run.finished_jobs}
        stale = [job for job in run.added_jobs if job.id not in run.jobs and job.id not in finished]
        if stale and rng.random() < 0.3:
            jobs.insert(rng.randint(0, len(jobs)), rng.choice(stale))
        ended = [
            job.ended(is_fatal=rng.random() < 0.1) if rng.random() < 0.15 else job.ended(self.output(job))
            for job in jobs
        ]
        run.move(*ended, is_cached=rng.random() < 0.5)

    def output(self, job):
        rng = self.rng
        if job.spec.role == "condition":
            return rng.random() < 0.6
        output = {"ok": rng.random() < 0.6, "text": "x" * rng.choice([0, 0, 20, 200])}
        if job.index is None and rng.random() < 0.1:
            output["_next_step"] = rng.choice([END, "nowhere", "step0", "step1"])
        return output

    def signal(self, name=None):
        self.sent += 1
        with suppress(BudgetExceeded, InvalidTransition):
            self.run.move(events.Signal(name or self.rng.choice(SIGNALS), json.dumps({"n": self.sent})))

    def end_child(self):
        running = [id for id, status in self.run.children.items() if status == "running"]
        for id in self.rng.sample(running, self.rng.randint(0, len(running))):
            self.run.end_child(id, self.rng.choices(["completed", "failed", "cancelled"], [8, 1, 1])[0])

    def pass_time(self):
        self.run.now += self.rng.choice([1, 5, 10])

    def pause(self):
        with suppress(InvalidTransition):
            self.run.move(events.Pause())

    def resume(self):
        with suppress(InvalidTransition):
            self.run.move(events.Resume())

    def retry(self):
        if self.run.status == "failed" and self.rng.random() < 0.7:
            raised = {budget: limit * 2 for budget, limit in self.limits.items() if "tree" not in budget}
            self.limits |= raised
            self.run.move(events.SetLimits(raised))
        with suppress(InvalidTransition):
            self.run.move(events.Retry())
            self.retries += 1

    def cancel(self):
        if self.rng.random() < 0.5:
            self.run.post("cancel")
            return
        with suppress(InvalidTransition):
            self.run.move(events.Cancel("It was cancelled."))

    def drain(self):
        """Give the run all that it waits for. It must end."""
        run = self.run
        self.resume()
        for _ in range(200):
            run.move(*(job.ended(job.spec.role == "condition" or {"ok": True}) for job in run.jobs.values()))
            for id, status in run.children.items():
                if status == "running":
                    run.end_child(id, "completed")
            if run.status == "waiting_for_signal":
                for name in SIGNALS:
                    self.signal(name)
            if run.status == "waiting_for_signal" and self.limits:
                self.cancel()  # its signal may be one that it can't afford
            if run.status == "running":
                run.now = run.wake_at or run.now
            self.check()
            if run.has_ended:
                return
        raise AssertionError("it never ends")

    def check(self):
        self.check_limits()
        self.check_ending()
        self.check_waits()
        self.check_compensation()

    def check_limits(self):
        run, progress = self.run, self.run.progress
        spent = sum(
            job.spec.cost_units
            for job, outcome in run.finished_jobs
            if outcome.status == "completed" and job.spec.role != "undo"
        )
        held = sum(job.spec.cost_units for job in run.jobs.values() if job.spec.role != "undo")
        transitions = sum(entry.kind == "transition" for entry in run.history)
        assert (progress.cost_units, progress.held_units) == (spent, held)
        assert (progress.transitions, progress.jobs) == (transitions, len(run.jobs))
        assert run.tree is None or (run.tree.cost_units, run.tree.held_units) == (spent, held)
        used = {
            "max_transitions": transitions + any(job.spec.role != "undo" for job in run.jobs.values()),
            "max_cost_units": spent + held,
            "max_tree_cost_units": spent + held,
            "max_state_bytes": len(run.state),
            "max_for_each_items": sum(job.spec.role == "branch" for job in run.jobs.values()),
            "max_started_workflows": progress.started_workflows,
        }
        for budget, limit in self.limits.items():
            assert used[budget] <= limit, budget

    def check_ending(self):
        run = self.run
        ends = sum(entry.kind in ("failed", "cancelled") for entry in run.history)
        assert ends == self.retries + (run.status in ("failed", "cancelled", "compensating"))
        assert [entry.position for entry in run.history] == list(range(1, len(run.history) + 1))
        if run.has_ended:
            assert (run.jobs, run.waits, run.wake_at, run.deadline_at) == ({}, {}, None, None)

    def check_waits(self):
        run, progress = self.run, self.run.progress
        heard = [
            number
            for entry in run.history
            if entry.kind == "transition"
            for number in signal_numbers(json.loads(entry.patch or "{}").get("heard", {}))
        ]
        consumed = [json.loads(signal.payload)["n"] for signal in run.signals.values() if signal.is_consumed]
        assert sorted(heard) == consumed, "a signal was used twice, or used up by a step that didn't complete"
        assert progress.unconsumed == len(run.unconsumed)
        if run.has_ended or (progress.is_paused and progress.phase == "ready"):
            return
        step = run.definition.steps[progress.position]
        if progress.phase == "active" and isinstance(step, steps.WaitForSignals):
            present = [name in {signal.name for signal in run.unconsumed} for name in step.signals]
            assert not (all(present) if step.mode == "all" else any(present))
            assert (run.wake_at is None) == (step.timeout is None)
        else:
            is_awaiting = any(run.children[id] == "running" for id in run.waits)
            assert run.jobs or run.inbox or run.wake_at is not None or is_awaiting

    def check_compensation(self):
        run = self.run
        undoable = {step.name for step in run.definition.steps if step.compensate}
        started = [job.spec.step_name for job in run.added_jobs if job.spec.role != "undo"]
        newest_first = [name for name in dict.fromkeys(reversed(started)) if name in undoable]
        undone = [job.spec.step_name for job in run.added_jobs if job.spec.handler == "undo"]
        if run.status in ("failed", "cancelled"):
            assert undone == newest_first
            assert run.definition.on_failure is None or run.added_jobs[-1].spec.handler == "hook"
        elif run.status == "compensating":
            assert undone == newest_first[: len(undone)]
            assert [job.spec.role for job in run.jobs.values()] == ([] if run.waits else ["undo"])
        else:
            assert not undone


def signal_numbers(heard):
    return [heard["n"]] if "n" in heard else [payload["n"] for payload in heard.values()]


@pytest.mark.parametrize("seeds", [range(500), pytest.param(range(500, 8000), marks=pytest.mark.slow)])
def test_a_run_keeps_its_limits_loses_no_wait_ends_once_and_undoes_what_it_started(seeds):
    seen = Counter()
    for seed in seeds:
        trial = Trial(seed)
        try:
            trial.play()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update({trial.run.status, *(entry.kind for entry in trial.run.history)})
    for kind in ("completed", "failed", "cancelled", "compensation", "hook", "retried", "resumed", "signal"):
        assert seen[kind] > len(seeds) / 20, kind
