"""The workflow builder."""

import sys
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from queuety_async.context import only_in_a_body, running
from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.options import WorkOptions, checked_options, one_of
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.values import codec
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds, whole
from queuety_async.workflows import steps
from queuety_async.workflows.building.blueprint import Blueprint
from queuety_async.workflows.building.step_arguments import (
    Naming,
    StepOptions,
    WaitOptions,
    but_defaults,
    checked_key,
    checked_mode,
    checked_runs,
    checked_signals,
    forgotten,
    only,
    optional_key,
    step_name,
)
from queuety_async.workflows.building.step_handler import Decorated, StateStep, ValueStep, work
from queuety_async.workflows.engine.definition import Work
from queuety_async.workflows.engine.state import SELF, Itself, State, encode_object
from queuety_async.workflows.engine.step import Step
from queuety_async.workflows.handle import WorkflowHandle
from queuety_async.workflows.steps.children import INDEX_KEY
from queuety_async.workflows.steps.modes import Mode
from queuety_async.workflows.storage.dispatch import Bundle, dispatch_run


@recorded_in_bodies
class Workflow(Blueprint):
    """A workflow's definition. A run follows the one it was dispatched with, whatever is deployed later."""

    async def dispatch(
        self, state: object = None, *, connection: AnyConnection = None, detached: bool = False
    ) -> WorkflowHandle:
        """Start a run from `state`, a dict or a model.

        If a handler starts it, it joins that handler's tree, unless it is `detached`.
        """
        run = await dispatch_run(self._registry, self._call(state, connection, detached))
        return WorkflowHandle(self._registry, run.id, created=run.is_new)

    def max_for_each_items(self, limit: int) -> Self:
        """At most this many items in one `for_each`."""
        return self._limited("max_for_each_items", limit)

    def max_started_workflows(self, limit: int) -> Self:
        """At most this many children from `start_workflows` and `start_agents`."""
        return self._limited("max_started_workflows", limit)

    def max_tree_cost_units(self, limit: int) -> Self:
        """At most this much cost in the run and all its descendants."""
        return self._limited("max_tree_cost_units", limit)

    def max_tree_spend(self, limit: int) -> Self:
        """At most this much in the charges of the run and all its descendants."""
        return self._limited("max_tree_spend", limit)

    def max_tree_workflows(self, limit: int) -> Self:
        """At most this many descendants."""
        return self._limited("max_tree_workflows", limit)

    def must_complete_within(self, duration: Duration) -> Self:
        """Fail the run this long after its dispatch, waits included."""
        return self._changed(deadline=seconds(duration, "must_complete_within"))

    def defaults(self, **options: Unpack[WorkOptions]) -> Self:
        """Options for the steps whose handler and definition set none."""
        given = checked_options(options, f"the defaults of {self.name!r}", may_be_free=True)
        defaults = given.over(self._draft.definition.defaults)
        defaults.check_limit_has_group(f"The defaults of {self.name!r}")
        return self._changed(defaults=defaults)

    def on_failure(self, step: StateStep, **options: Unpack[WorkOptions]) -> Self:
        """Run `step(state)` last when the run fails. `current().error` has the cause."""
        return self._changed(on_failure=work(step, "undo", options, self._draft.definition.defaults))

    def on_cancel(self, step: StateStep, **options: Unpack[WorkOptions]) -> Self:
        """Run `step(state)` last when the run is cancelled."""
        return self._changed(on_cancel=work(step, "undo", options, self._draft.definition.defaults))

    def then(
        self, step: StateStep, *, compensate: StateStep | None = None, **options: Unpack[StepOptions]
    ) -> Self:
        """Run `step(state)` and merge its output. If the run fails, `compensate(state)` undoes it."""
        task = self._work(step, "step", options)
        return self._add(steps.Task, task.handler, options, compensate, work=task)

    def parallel(
        self,
        parts: Sequence[StateStep],
        *,
        compensate: StateStep | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Run the steps side by side. All must succeed; their outputs are merged in this order."""
        if not isinstance(parts, list | tuple) or not parts:
            raise InvalidDefinition(f"parallel in {self.name!r} takes a list of at least one step.")
        works = tuple(self._work(part, "step", options) for part in parts)
        return self._add(steps.Parallel, "parallel", options, compensate, parts=works)

    def for_each(
        self,
        items_key: str,
        step: ValueStep,
        result_key: str | None = None,
        *,
        mode: Mode = "all",
        quorum: int | None = None,
        reducer: ValueStep | None = None,
        compensate: StateStep | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Run `step(state, item)` for each item of a list, then `reducer(state, aggregate)`."""
        branch = self._work(step, "branch", options)
        return self._add(
            steps.ForEach, branch.handler, options, compensate,
            items_key=checked_key(items_key, "items_key"), work=branch, result_key=optional_key(result_key),
            reducer=reducer and self._work(reducer, "reducer", {}),
            **checked_mode(mode, quorum, branch.handler),
        )  # fmt: skip

    def delay(self, duration: Duration, **naming: Unpack[Naming]) -> Self:
        """Sleep, holding no worker."""
        return self._add(
            steps.Delay, "delay", only(naming), seconds=seconds(duration, "delay", allow_zero=True)
        )

    def repeat_until(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: object = True,
        *,
        condition: StateStep | None = None,
        max_iterations: int | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Jump back to an earlier step until the state's key, or `condition(state)`, equals `expected`."""
        earlier = [step.name for step in self._draft.definition.steps]
        if target_step not in earlier:
            raise InvalidDefinition(
                f"repeat_until in {self.name!r} must jump to an earlier step ({', '.join(earlier)}), "
                f"not {target_step!r}."
            )
        if (state_key is None) == (condition is None):
            raise InvalidDefinition(f"repeat_until({target_step!r}) needs either state_key or condition.")
        return self._add(
            steps.RepeatUntil, "repeat_until", options if condition else only(options),
            target=target_step, state_key=optional_key(state_key, "state_key"),
            expected=codec.encode(expected, "expected"),
            condition=condition and self._work(condition, "condition", options),
            max_iterations=None if max_iterations is None else whole(max_iterations, "max_iterations"),
        )  # fmt: skip

    def end(self, **naming: Unpack[Naming]) -> Self:
        """Complete the run here, so that later steps are reached only by a jump."""
        return self._add(steps.End, "end", only(naming))

    def wait_for_signal(
        self, signal: str, result_key: str | None = None, **options: Unpack[WaitOptions]
    ) -> Self:
        """Wait for the oldest matching signal. Its payload goes under `result_key`, or is merged."""
        return self._wait(steps.WaitForSignal, [signal], "all", result_key, options)

    def wait_for_signals(
        self,
        signals: Sequence[str],
        mode: Literal["all", "any"] = "all",
        result_key: str | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Wait for all or any of the signals. `{signal: payload}` goes under `result_key`, or is merged."""
        signals = checked_signals(signals)
        for signal in signals if result_key is None else ():
            checked_key(signal, "with no result_key, a signal's name")
        return self._wait(
            steps.WaitForSignals, signals, one_of(mode, "mode", ("all", "any")), result_key, options
        )

    def run_workflow(
        self, definition: "Workflow | Itself", result_key: str | None = None, **naming: Unpack[Naming]
    ) -> Self:
        """Run a child from this state, and take its result, or fail with it."""
        name, hash, children = self._child(definition)
        return self._changed(*children)._add(
            steps.RunWorkflow, name, only(naming), definition=hash, result_key=optional_key(result_key),
            child_has_undo=definition is SELF or any(child.definition.has_undo for child in children),
        )  # fmt: skip

    def start_workflows(
        self,
        items_key: str,
        definition: "Workflow | Itself",
        result_key: str = "started_workflow_ids",
        payload_key: str = "item",
        inherit_state: bool = True,
        **naming: Unpack[Naming],
    ) -> Self:
        """Start an independent run for each item, all or none, and put their ids under `result_key`."""
        if not isinstance(inherit_state, bool):
            raise InvalidDefinition(f"inherit_state must be True or False, not {inherit_state!r}.")
        if payload_key == INDEX_KEY:
            raise InvalidDefinition(f"payload_key can't be {INDEX_KEY!r}, which holds each child's index.")
        name, hash, children = self._child(definition)
        return self._changed(*children)._add(
            steps.StartWorkflows, f"start_{name}", only(naming),
            definition=hash, items_key=checked_key(items_key, "items_key"),
            result_key=checked_key(result_key, "result_key"),
            payload_key=checked_key(payload_key, "payload_key"), inherit_state=inherit_state,
        )  # fmt: skip

    def wait_for_workflows(
        self,
        runs: str | Sequence[int],
        mode: Mode = "all",
        result_key: str | None = None,
        quorum: int | None = None,
        **naming: Unpack[Naming],
    ) -> Self:
        """Wait for runs, given by id or by a key of the state. `{"id": result}` goes under `result_key`."""
        return self._add(
            steps.WaitForWorkflows,
            "wait_for_workflows",
            only(naming),
            runs=checked_runs(runs),
            result_key=optional_key(result_key),
            **checked_mode(mode, quorum, "wait_for_workflows"),
        )

    def start_agents(
        self,
        items_key: str,
        definition: "Workflow | Itself",
        result_key: str = "agent_workflow_ids",
        payload_key: str = "agent_task",
        inherit_state: bool = True,
        **naming: Unpack[Naming],
    ) -> Self:
        """`start_workflows`, with the keys that `wait_for_agents` reads."""
        return self.start_workflows(items_key, definition, result_key, payload_key, inherit_state, **naming)

    def wait_for_agents(
        self,
        runs: str | Sequence[int] = "agent_workflow_ids",
        mode: Mode = "all",
        result_key: str | None = "agent_results",
        quorum: int | None = None,
        **naming: Unpack[Naming],
    ) -> Self:
        """`wait_for_workflows`, for the runs of `start_agents`."""
        return self.wait_for_workflows(runs, mode, result_key, quorum, **naming)

    def __call__(self, state: object = None) -> Coroutine[Any, Any, State]:
        """In the body of a durable function: run this workflow as its child, and give its final state."""
        context: Any = running.get()
        if context is None or not context._is_body:
            raise only_in_a_body(f"Awaiting the workflow {self.name!r}", "From here, use .dispatch(...).")
        call: Coroutine[Any, Any, State] = context._call_run(
            self._registry, lambda: self.bind(state), sys._getframe(1)
        )
        return call

    def _work(self, handler: Decorated, role: str, options: Mapping[str, Any]) -> Work:
        return work(handler, role, options, self._draft.definition.defaults, StepOptions)

    def _wait(
        self,
        kind: type[Step],
        signals: Sequence[str],
        mode: str,
        result_key: str | None,
        options: WaitOptions,
    ) -> Self:
        only(options, WaitOptions)
        names = tuple(checked_name(signal, "a signal's name") for signal in signals)
        match, timeout, on_timeout = (
            options.get("match_payload"),
            options.get("timeout"),
            options.get("on_timeout"),
        )
        if on_timeout is not None and timeout is None:
            raise InvalidDefinition(f"The wait for {names[0]!r} has on_timeout but no timeout.")
        return self._add(
            kind, "+".join(names), options,
            signals=names, mode=mode, result_key=optional_key(result_key),
            match_payload=None if match is None else encode_object(match, "match_payload"),
            correlation_key=optional_key(options.get("correlation_key"), "correlation_key"),
            timeout=None if timeout is None else seconds(timeout, "timeout"),
            on_timeout=None if on_timeout is None else checked_name(on_timeout, "on_timeout"),
        )  # fmt: skip

    def _child(self, definition: "Workflow | Itself") -> tuple[str, str | None, tuple[Bundle, ...]]:
        if definition is SELF:
            return self.name, None, ()
        if not isinstance(definition, Workflow):
            raise InvalidDefinition(
                f"A child of {self.name!r} must be a workflow or SELF, not {definition!r}."
            )
        if definition._key is not None or definition._tags or definition._account:
            raise InvalidDefinition(
                f"The child {definition.name!r} can't have an idempotency key, an account or tags. "
                "Put them on the parent, whose account and tags pass down."
            )
        return definition.name, definition.definition_hash, (definition._draft.bundle,)

    def _add(
        self,
        kind: type[Step],
        stem: str,
        options: Mapping[str, Any],
        compensate: StateStep | None = None,
        **fields: Any,
    ) -> Self:
        step = kind(
            name=step_name(options.get("name"), stem, self._draft.definition),
            forget=forgotten(options.get("forget") or ()),
            compensate=self._work(compensate, "undo", {}) if compensate else None,
            **but_defaults(kind, fields),
        )
        step.check(self._draft.definition)
        return self._changed(steps=(*self._draft.definition.steps, step))
