"""A durable function's run with its record in memory, so that it can be interrupted anywhere, quickly."""

import random
from collections import Counter
from functools import partial

from queuety_async.durable.context import Origin
from queuety_async.durable.driver import ArrivedResult, Driver, News, SentSignal
from queuety_async.durable.engine.report import Accepted, BodyWaits
from queuety_async.durable.replay.record import Failure, Result, Started, read_fact
from queuety_async.values import codec
from queuety_async.workflows.engine.run import BodyProgress

BEGAN_AT = 1_800_000_000.0
JOB = Origin(run_id=1, job_id=1, trace=None, resources=None, account=None, tags=None)


class World:
    """Each call takes a time that the seed decides. Its value is new each time that it is made."""

    def __init__(self, function, seed, signals, cancel_at):
        self.function, self.seed = function, seed
        self.now = BEGAN_AT
        self.cancel_at = None if cancel_at is None else BEGAN_AT + cancel_at
        self.signals = [
            SentSignal(number, BEGAN_AT + at, name, codec.dump({"number": number}))
            for number, (at, name) in enumerate(sorted(signals), 1)
        ]
        self.progress = BodyProgress()
        self.record = []
        self.made = Counter()
        self.outside, self.steps = {}, {}
        self.commits = 0

    def run(self, is_interrupted):
        """The body's ending. It leaves memory after each commit for whose number `is_interrupted` holds."""
        driver = self._replayed()
        while True:
            report = driver.report(len(driver.steps), self.now)
            started = self._commit(report)
            if not isinstance(report.then, BodyWaits):
                return report.then
            driver.committed(Accepted(report, started))
            self.steps = {id: self.steps.get(id) or self._make(id) for id in driver.steps}
            if is_interrupted(self.commits):
                driver.unload()
                driver = self._replayed()
                assert driver.difference is None
                assert driver.steps.keys() == self.steps.keys()
            self._tell_next(driver, report.then.due)

    def _replayed(self):
        make = partial(self.function.new_body, "{}", JOB)
        driver = Driver(make, self.progress, self.now, has_twin=True)
        driver.replay([read_fact(text) for text in self.record], self.progress, self.now)
        if self.commits:
            self._hear(driver)
        return driver

    def _commit(self, report):
        self.commits += 1
        self.progress.began_at = report.began_at
        self.signals = [signal for signal in self.signals if signal.number not in report.signals_taken]
        for number in (*report.given_up, *report.arrivals_read):
            del self.outside[number]
        started = []
        for id, _ in report.calls:
            self.progress.calls += 1
            self.outside[self.progress.calls] = self._make(id)
            started.append(Started(id, self.progress.calls))
        self.record += [codec.dump(fact) for fact in (*report.facts, *started)]
        return started

    def _make(self, id):
        self.made[id] += 1
        chance = random.Random(f"{self.seed} {id!r}")
        ends_at = self.now + chance.uniform(0.1, 10)
        if chance.random() < 0.15:
            return Result(id, ends_at, failure=Failure("JobFailed", f"{id.name} broke"))
        return Result(id, ends_at, codec.dump(self.made.total()))

    def _tell_next(self, driver, due):
        times = [result.clock for result in (*self.outside.values(), *self.steps.values())]
        times += [signal.at for signal in self.signals if signal.at > self.now]
        self.now = min(at for at in (*times, due, self.cancel_at) if at is not None)
        if self.now == self.cancel_at:
            self.cancel_at, self.progress.cancel_reason = None, "cancel() was called."
            self.outside, self.steps = {}, {}
        for id, result in list(self.steps.items()):
            if result.clock == self.now:
                del self.steps[id]
                driver.tell(result)
        self._hear(driver)

    def _hear(self, driver):
        arrivals = [
            ArrivedResult(number, result.clock, result.value, result.failure)
            for number, result in self.outside.items()
            if result.clock <= self.now
        ]
        signals = [
            each for each in self.signals if driver.signals_heard < each.number and each.at <= self.now
        ]
        sent = max([driver.signals_heard, *(signal.number for signal in signals)])
        driver.hear(News(self.now, arrivals, signals), self.progress, sent)
