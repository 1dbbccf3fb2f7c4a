"""A fan-out's state, decoded once for all the branches that a worker runs."""

import copy
from typing import Any, NoReturn

from msgspec.structs import force_setattr

from queuety_async import codec
from queuety_async.errors import Abort
from queuety_async.workflows.state import State, split
from queuety_async.workflows.step_handler import AnyStep

LARGEST_COPY = 32 * 1024


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Abort(
        "A fan-out's branches share its items and any large value of the state. Copy one before you change it."
    )


class SharedList(list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class SharedDict(dict[str, Any]):
    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _shared(value: Any) -> Any:
    if type(value) is list:
        return SharedList([_shared(member) for member in value])
    if type(value) is dict:
        return SharedDict({key: _shared(member) for key, member in value.items()})
    return value


class SharedState:
    """Each branch gets its own copy of the small values. The items and large values are read-only."""

    def __init__(self, text: str, items_key: str | None) -> None:
        self._text = text
        self._items_key = items_key
        self._split: tuple[State, str] | None = None
        self._typed: Any = None

    def for_branch(self, handler: AnyStep) -> Any:
        if handler.annotations[0] not in (Any, State, dict):
            return self._typed_copy(handler)
        if self._split is None:
            self._split = self._divide()
        shared, small = self._split
        state: State = codec.decode(small)
        state.update(shared)
        return state

    def _divide(self) -> tuple[State, str]:
        state: dict[str, Any] = split(self._text)
        shared, room = {}, LARGEST_COPY
        for key in sorted(state, key=lambda key: len(state[key])):
            if key == self._items_key or len(state[key]) > room:
                shared[key], state[key] = _shared(codec.decode(state[key])), None
            else:
                room -= len(state[key])
        return shared, codec.dump(state)

    def _typed_copy(self, handler: AnyStep) -> Any:
        if len(self._text) <= LARGEST_COPY:
            return handler.read_state(self._text)
        if self._typed is None:
            self._typed = typed = handler.read_state(self._text)
            for name in getattr(typed, "__struct_fields__", ()):
                force_setattr(typed, name, _shared(getattr(typed, name)))
            fields = typed if isinstance(typed, dict) else getattr(typed, "__dict__", {})
            fields.update({name: _shared(value) for name, value in fields.items()})
        return copy.copy(self._typed)
