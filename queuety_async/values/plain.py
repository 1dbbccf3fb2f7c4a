"""Check many small JSON values at once, with every loop over them in C."""

import math
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

import msgspec

MOST_MEMBERS = 2**16
MOST_CHARACTERS = 2**20
PLAIN = {str, int, float, bool, type(None), list, tuple, dict}


def plain_size(values: list[Any], levels: int) -> int | None:
    """Their size as a JSON list, or None if they need checking one by one.

    They do unless they are small, have only JSON's own types, and are nested less than `levels` deep.
    """
    level, members, characters = values, 0, 0
    for _ in range(levels):
        kinds = set(map(type, level))
        if not kinds <= PLAIN:
            return None
        of = {kind: level if len(kinds) == 1 else _only(kind, level) for kind in kinds}
        dicts, lists = of.get(dict, []), of.get(list, []) + of.get(tuple, [])
        members += sum(map(len, chain(dicts, lists)))
        if members > MOST_MEMBERS:
            return None
        keys = list(chain.from_iterable(dicts))
        if not set(map(type, keys)) <= {str}:
            return None
        characters += sum(map(len, chain(keys, of.get(str, ()))))
        if characters > MOST_CHARACTERS or not all(map(math.isfinite, of.get(float, ()))):
            return None
        if int in of and max(map(int.bit_length, of[int])) > 64:
            return None
        level = list(chain.from_iterable(chain(lists, map(dict.values, dicts))))
        if not level:
            try:
                return len(msgspec.json.encode(values))
            except UnicodeEncodeError:
                return None
    return None


def _only(kind: type, values: list[Any]) -> list[Any]:
    return list(compress(values, map(is_, map(type, values), repeat(kind))))
