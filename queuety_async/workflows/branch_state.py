"""A fan-out's state, decoded once for all the branches that a worker runs."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import force_setattr

from queuety_async.errors import Abort
from queuety_async.values import codec
from queuety_async.workflows.building.step_handler import AnyStep
from queuety_async.workflows.engine.state import State, split

LARGEST_COPY = 32 * 1024
# Lower, because a longer list also means more branches to copy it for.
LARGEST_COPY_OF_ITEMS = 2 * 1024


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Abort("A fan-out's branches share the large values of the state. Copy one before you change it.")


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


def _is_plain(value: Any) -> bool:
    """Whether `_shared` leaves nothing in it that can be changed."""
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


class SharedState:
    """Each branch gets its own copy of the small values. Large ones are shared, and so read-only."""

    def __init__(self, text: str, items_key: str | None) -> None:
        self._text = text
        self._items_key = items_key
        self._make_typed: Callable[[], Any] | None = None

    def for_branch(self, handler: AnyStep) -> Any:
        if handler.annotations[0] not in (Any, State, dict):
            self._make_typed = self._make_typed or self._typed_maker(handler)
            return self._make_typed()
        shared, small = self._divided
        state: State = codec.decode(small)
        state.update(shared)
        return state

    @cached_property
    def _divided(self) -> tuple[State, str]:
        """The large values, and the JSON of the rest."""
        state: dict[str, Any] = split(self._text)
        shared, room = {}, LARGEST_COPY
        for key in sorted(state, key=lambda key: len(state[key])):
            size = len(state[key])
            if size > room or (key == self._items_key and size > LARGEST_COPY_OF_ITEMS):
                shared[key], state[key] = _shared(codec.decode(state[key])), None
            else:
                room -= size
        return shared, codec.dump(state)

    def _typed_maker(self, handler: AnyStep) -> Callable[[], Any]:
        read_afresh = partial(handler.read_state, self._text)
        if len(self._text) <= LARGEST_COPY:
            return read_afresh
        typed = read_afresh()
        get, put = (dict.get, dict.__setitem__) if isinstance(typed, dict) else (getattr, _force)
        large = {key: value for key in self._divided[0] if (value := get(typed, key, None)) is not None}
        # A model can't be made read-only, and is read faster than it is copied.
        if not _is_plain(large):
            return read_afresh
        shared = _shared(large)
        for key, value in shared.items():
            put(typed, key, value)
        kept = {id(value): value for value in shared.values()}
        return lambda: copy.deepcopy(typed, dict(kept))


def _force(model: Any, name: str, value: Any) -> None:
    (force_setattr if isinstance(model, Struct) else object.__setattr__)(model, name, value)
