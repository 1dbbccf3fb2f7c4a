"""Random machines under random events, beside a plain model. A failure names its seed."""

import json
import random
from collections import Counter, deque

import pytest

from queuety_async import BudgetExceeded, InvalidTransition, Queuety
from queuety_async.workflows.engine import events
from tests.support.memory_run import MemoryRun

app = Queuety()
act = app.step(lambda state, event: None, name="act")
is_even = app.guard(lambda state, event: state["n"] % 2 == 0, name="is_even")
EVENTS = ("left", "right", "up")


def random_machine(rng):
    names = [f"state{number}" for number in range(rng.randint(1, 5))]
    ending = rng.choice(["completed", "failed", "cancelled"])
    targets = [*names, *names, "end"]
    machine = app.machine("random")
    for budget in ("max_transitions", "max_cost_units"):
        if rng.random() < 0.3:
            machine = getattr(machine, budget)(rng.randint(2, 12))
    for name in names:
        machine = machine.state(name)
        if rng.random() < 0.5:
            on_error = rng.choice([None, *targets])
            machine = machine.action(act, on_error=on_error, cost_units=rng.randint(0, 3))
        if rng.random() < 0.3:
            machine = machine.after(5, rng.choice(targets))
        for event in rng.sample(EVENTS, rng.randint(1, 3)):
            for guard in rng.choice([[None], [None], [is_even], [is_even, None]]):
                machine = machine.on(event, rng.choice(targets), guard=guard)
    return machine.state("end", terminal=ending).definition


class OverBudget(Exception):
    pass


class Model:
    """What the manual says of machines, with no storage."""

    def __init__(self, definition):
        self.states = {state.name: state for state in definition.steps}
        self.limits = definition.limits
        self.n = self.transitions = self.cost = 0
        self.kept = deque()
        self.rejected = 0
        self.state = self.status = None

    def enter(self, name):
        self.state = state = self.states[name]
        if state.terminal:
            self.status = state.terminal
        elif state.action:
            self.afford("max_cost_units", self.cost + state.action.options.cost_units)
            self.status = "running"
        else:
            self.wait()

    def afford(self, budget, needed):
        if needed > self.limits.get(budget, needed):
            raise OverBudget

    def go(self, target, n=None):
        self.afford("max_transitions", self.transitions + 1)
        self.transitions += 1
        self.n = self.n if n is None else n
        self.enter(target)

    def target(self, event):
        edges = (edge for edge in self.state.edges if edge.event == event)
        return next((edge.target for edge in edges if not edge.guard or self.n % 2 == 0), None)

    def wait(self):
        self.status = "waiting_event"
        while self.kept:
            event, n = self.kept.popleft()
            if target := self.target(event):
                self.go(target, n)
                return
            self.rejected += 1

    def send(self, event, n):
        if self.status == "running":
            self.kept.append((event, n))
        elif self.status == "waiting_event" and (target := self.target(event)):
            self.go(target, n)
        else:
            raise InvalidTransition

    def acted(self, output):
        if output is not None:
            self.cost += self.state.action.options.cost_units
            self.n = output["n"]
            if output["_event"] is None:
                self.wait()
                return
        if target := (output and self.target(output["_event"])) or self.state.on_error:
            self.go(target)
        else:
            self.status = "failed"

    def unprompted(self, change, *arguments):
        try:
            change(*arguments)
        except OverBudget:
            self.status = "failed"


def send(run, model, event, n):
    before = dict(vars(model))
    signal = events.Signal(event, json.dumps({"n": n}))
    try:
        model.send(event, n)
    except (InvalidTransition, OverBudget) as refusal:
        vars(model).update(before)
        with pytest.raises(BudgetExceeded if isinstance(refusal, OverBudget) else InvalidTransition):
            run.move(signal)
    else:
        run.move(signal)


def play(seed):
    rng = random.Random(seed)
    definition = random_machine(rng)
    run, model = MemoryRun(definition, {"n": 0}, app.registry.guards), Model(definition)
    run.move()
    model.unprompted(model.enter, "state0")
    for _ in range(40):
        roll, n = rng.random(), rng.randint(0, 9)
        if roll < 0.5:
            send(run, model, rng.choice(EVENTS), n)
        elif roll < 0.85 and run.jobs:
            [job] = run.jobs.values()
            output = None if rng.random() < 0.1 else {"n": n, "_event": rng.choice([None, None, *EVENTS])}
            run.move(job.ended(output), is_cached=rng.random() < 0.5)
            model.unprompted(model.acted, output)
        elif roll < 0.99:
            run.now += 5
            run.move()
            if model.status == "waiting_event" and model.state.after:
                model.unprompted(model.go, model.state.after[1])
        elif not run.has_ended:
            run.move(events.Cancel("It was cancelled."))
            model.status = "cancelled"
        progress = run.progress
        assert (run.status, definition.steps[progress.position].name) == (model.status, model.state.name)
        assert (progress.transitions, progress.cost_units) == (model.transitions, model.cost)
        assert json.loads(run.state) == {"n": model.n}
        assert len(run.jobs) == (model.status == "running")
        too_late = len(model.kept) if run.has_ended else 0
        assert sum(entry.kind == "rejected" for entry in run.history) == model.rejected + too_late
        assert len(run.unconsumed) == len(model.kept) - too_late
    return run


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 6000), marks=pytest.mark.slow)])
def test_a_machine_does_what_the_model_does(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            run = play(seed)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update({run.status, *(entry.kind for entry in run.history)})
    for kind in ("completed", "failed", "cancelled", "waiting_event", "action", "rejected"):
        assert seen[kind] > len(seeds) / 20, kind
