"""What `@app.step` makes of a function, and how each role calls it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.handler import Handler, HandlerOptions, Registry
from queuety_async.jobs.options import Options, WorkOptions, checked_options
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Work
from queuety_async.workflows.engine.state import encode_object, refuse_reserved

P = ParamSpec("P")
Returned = TypeVar("Returned")

SECOND_PARAMETER = {"branch": "item", "reducer": "aggregate", "action": "event"}
RESERVED_OUTPUT = {"step": "_next_step", "reducer": "_next_step", "action": "_event"}


class StepHandler(Handler, Generic[P, Returned]):
    """A handler for steps, branches and actions. Calling it still runs the plain function."""

    is_step = True

    def __init__(self, registry: Registry, function: Callable[P, Returned], given: HandlerOptions) -> None:
        super().__init__(registry, function, given)
        if not self._takes(1) and not self._takes(2):
            raise InvalidDefinition(
                f"The step {self.name!r} must take the state, "
                "and at most one more argument that has no default."
            )
        self._output = f"The output of {self.name!r}"
        registry.add(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        returned: Returned = self.function(*args, **kwargs)
        return returned

    def _takes(self, count: int) -> bool:
        try:
            self.signature.inspected.bind(*range(count))
        except TypeError:
            return False
        return True

    @cached_property
    def annotations(self) -> list[Any]:
        """Of the state and of the second argument."""
        return [
            *(self.signature.hints.get(name, Any) for name in self.signature.inspected.parameters),
            Any,
            Any,
        ][:2]

    @cached_property
    def read_state(self) -> Callable[[str], Any]:
        return self.signature.reader(self.annotations[0], f"The state given to {self.name!r}")

    @cached_property
    def read_second(self) -> Callable[[str], Any]:
        return self.signature.reader(self.annotations[1], f"The second argument of {self.name!r}")

    def encode_output(self, role: str, value: object) -> str:
        if role in RESERVED_OUTPUT:
            return encode_object(value, self._output, RESERVED_OUTPUT[role])
        if role == "undo":
            return "null"
        text = codec.encode(value, self._output)
        refuse_reserved(text, self._output)
        return text


AnyStep = StepHandler[..., Any]


class Decorated(Protocol):
    """What tells a step handler from a job or a bare function."""

    def encode_output(self, role: str, value: object) -> str: ...


class StateStep(Decorated, Protocol):
    """An `@app.step` that takes the state."""

    def __call__(self, state: Any, /) -> Any: ...


class ValueStep(Decorated, Protocol):
    """An `@app.step` that takes the state, and an item, an aggregate or an event."""

    def __call__(self, state: Any, value: Any, /) -> Any: ...


def work(
    handler: Decorated,
    role: str,
    given: Mapping[str, Any],
    defaults: Options | None = None,
    takes: type = WorkOptions,
) -> Work:
    """`handler` in a role of some definition, with that definition's options for it."""
    if not isinstance(handler, StepHandler):
        raise InvalidDefinition(f"{handler!r} is not a step. Decorate the function with @app.step.")
    second = SECOND_PARAMETER.get(role)
    if not handler._takes(2 if second else 1):
        expected = f"(state, {second})" if second else "(state)"
        raise InvalidDefinition(
            f"The step {handler.name!r} is called with {expected} here. Give it those parameters."
        )
    owner = f"the step {handler.name!r}"
    options = checked_options(given, owner, takes=takes, may_be_free=True).over(handler.declared)
    handler.check_rate_units(options.over(defaults or Options()).rate_units)
    options.over(defaults or Options()).check_limit_has_group(f"The step {handler.name!r}")
    return Work(handler.name, options)
