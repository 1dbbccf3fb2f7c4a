"""Give each branch of a fan-out a state of its own, without decoding all of it for each.

A worker decodes the large values once, as originals that can't be changed. A branch's state starts out with
those originals, and swaps each for a copy when the branch first reads it. The copy is one level deep, and
does the same with its own members. So a branch pays only for the lists and dicts that it touches.

The copies are real lists and dicts, since encoders and validators read those directly.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn, SupportsIndex

from msgspec import Struct
from msgspec.structs import force_setattr

from queuety_async.errors import Abort
from queuety_async.values import codec
from queuety_async.workflows.building.step_handler import AnyStep
from queuety_async.workflows.engine.state import State, split

LARGEST_DECODED_AFRESH = 2 * 1024
"""The smallest values are decoded for each branch, up to this many bytes in all."""
LARGEST_MODEL_DECODED_AFRESH = 32 * 1024
"""Higher, since copying a model takes longer than copying a dict."""


def _refuse(*_: object, **__: object) -> NoReturn:
    """Only code that goes around a copy's own methods can get hold of an original."""
    raise Abort("This part of the state is shared by a fan-out's branches. Copy it before you change it.")


class _OriginalList(list[Any]):
    __slots__ = ("is_flat",)
    is_flat: bool

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _OriginalDict(dict[str, Any]):
    __slots__ = ("is_flat",)
    is_flat: bool

    pop = popitem = clear = update = setdefault = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_ORIGINALS = frozenset((_OriginalList, _OriginalDict))


def _original(value: Any) -> Any:
    if type(value) is list:
        members = _OriginalList([_original(member) for member in value])
        members.is_flat = _ORIGINALS.isdisjoint(map(type, members))
        return members
    if type(value) is dict:
        fields = _OriginalDict({key: _original(member) for key, member in value.items()})
        fields.is_flat = _ORIGINALS.isdisjoint(map(type, fields.values()))
        return fields
    return value


def _own(value: Any) -> Any:
    """The value, or a copy of it if it is an original."""
    if type(value) is _OriginalList:
        return value.copy() if value.is_flat else _OwnList(value.copy())
    if type(value) is _OriginalDict:
        return value.copy() if value.is_flat else _OwnDict(value)
    return value


def _after_copying_members(method: Callable[..., Any]) -> Any:
    """For a method that hands out many members at once."""

    def wrapper(self: "_OwnList | _OwnDict", *arguments: Any, **keywords: Any) -> Any:
        self._copy_members()
        return method(self, *arguments, **keywords)

    return wrapper


class _OwnList(list[Any]):
    _has_originals = True

    def _copy_members(self) -> None:
        if self._has_originals:
            self[:], self._has_originals = [_own(member) for member in list.__iter__(self)], False

    def __getitem__(self, index: Any) -> Any:
        found = list.__getitem__(self, index)
        if isinstance(index, slice):
            self[index] = found = [_own(member) for member in found]
        elif type(found) in _ORIGINALS:
            self[index] = found = _own(found)
        return found

    def pop(self, index: SupportsIndex = -1) -> Any:
        return _own(list.pop(self, index))

    def __radd__(self, other: object) -> Any:
        """Python tries this before the other list's own `+` and `+=`, which read the members directly."""
        self._copy_members()
        return NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    __iter__ = _after_copying_members(list.__iter__)
    __reversed__ = _after_copying_members(list.__reversed__)
    __add__ = _after_copying_members(list.__add__)
    __mul__ = __rmul__ = _after_copying_members(list.__mul__)
    __imul__ = _after_copying_members(list.__imul__)
    copy = _after_copying_members(list.copy)


class _OwnDict(dict[str, Any]):
    def _copy_members(self) -> None:
        self.update({key: _own(member) for key, member in dict.items(self)})

    def __getitem__(self, key: str) -> Any:
        found = dict.__getitem__(self, key)
        if type(found) in _ORIGINALS:
            self[key] = found = _own(found)
        return found

    def __iter__(self) -> Any:
        """Because this is overridden, `dict(x)`, `{**x}`, `copy` and `|` read members by `__getitem__`."""
        return dict.__iter__(self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        dict.setdefault(self, key, default)
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        return _own(dict.pop(self, key, *default))

    def popitem(self) -> tuple[str, Any]:
        key, member = dict.popitem(self)
        return key, _own(member)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    items, values = map(_after_copying_members, (dict.items, dict.values))


def _is_plain(value: Any) -> bool:
    """Whether it holds only what JSON has, and so can be made an original."""
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


class SharedState:
    """The state of one fan-out on one worker."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._make_typed: Callable[[], Any] | None = None

    def for_branch(self, handler: AnyStep) -> Any:
        if len(self._text) <= LARGEST_DECODED_AFRESH:
            return handler.read_state(self._text)
        if handler.annotations[0] not in (Any, State, dict):
            self._make_typed = self._make_typed or self._typed_maker(handler)
            return self._make_typed()
        originals, small = self._divided
        return _OwnDict(codec.decode(small), **originals)

    @cached_property
    def _divided(self) -> tuple[State, str]:
        """The large values as originals, and the JSON of the rest, with a null in the place of each."""
        state: dict[str, Any] = split(self._text)
        originals, room = {}, LARGEST_DECODED_AFRESH
        for key in sorted(state, key=lambda key: len(state[key])):
            room -= len(state[key])
            if room < 0:
                originals[key], state[key] = _original(codec.decode(state[key])), None
        return originals, codec.dump(state)

    def _typed_maker(self, handler: AnyStep) -> Callable[[], Any]:
        """A model's fields can't tell when they are read, so each branch copies their top level at once."""
        read_afresh = partial(handler.read_state, self._text)
        if len(self._text) <= LARGEST_MODEL_DECODED_AFRESH:
            return read_afresh
        typed = read_afresh()
        get, put = (dict.get, dict.__setitem__) if isinstance(typed, dict) else (getattr, _force)
        large = {key: value for key in self._divided[0] if (value := get(typed, key, None)) is not None}
        if not _is_plain(large):
            return read_afresh  # Nested models are decoded faster than they are copied.
        originals = _original(large)
        for key, value in originals.items():
            put(typed, key, value)
        # deepcopy takes what its second argument has under an object's id as the copy of that object.
        return lambda: copy.deepcopy(typed, {id(value): _own(value) for value in originals.values()})


def _force(model: Any, name: str, value: Any) -> None:
    (force_setattr if isinstance(model, Struct) else object.__setattr__)(model, name, value)
