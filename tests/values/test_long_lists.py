"""Long lists are checked in slices, which must agree with the check of one member at a time."""

import datetime
import json
from collections import OrderedDict

import pytest

from queuety_async import InvalidPayload
from queuety_async.values import codec

FILLERS = [0, "a", None, 1.5, {"a": [1, True]}, ("é", {})]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def reordered():
    mapping = OrderedDict(a=1, b=2)
    mapping.move_to_end("a")
    return mapping


@pytest.mark.parametrize("member", [*FILLERS, 2**80, {1: 2}, nested(127), "x" * 2**21], ids=lambda _: "")
def test_what_fits_comes_back(member):
    value = [*FILLERS * 400, member, *FILLERS * 400]
    assert json.loads(codec.encode(value, "it")) == json.loads(json.dumps(value))


@pytest.mark.parametrize(
    "member",
    [
        float("nan"),
        {"a": [float("inf")]},
        "\ud800",
        {"\ud800": 1},
        {1: 0, "1": 0},
        10**4000,
        datetime.date.min,
        reordered(),
        nested(128),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("fillers", [FILLERS, [0] * 6])
def test_what_does_not_fit_is_refused_with_its_path(member, fillers):
    with pytest.raises(InvalidPayload, match=r"at \$\[2400\]"):
        codec.encode([*fillers * 400, member, *fillers * 400], "it")


def test_the_limit_is_exact():
    value = ["x" * 1021] * 65_536
    value[0] = "x" * 1020
    assert len(codec.encode(value, "it")) == 64 * 2**20
    value[0] += "x"
    with pytest.raises(InvalidPayload, match="64 MiB"):
        codec.encode(value, "it")
