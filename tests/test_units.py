import math
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queuety_async.errors import InvalidDefinition
from queuety_async.values.units import parse_duration, parse_megabytes, seconds, whole

seeded = settings(derandomize=True, deadline=None, database=None)
CENTURY = timedelta(days=36_525)
padding = st.sampled_from(["", " ", "\n", "\r\n", "\t", "\N{NO-BREAK SPACE}"])
cases = st.sampled_from([str.lower, str.upper, str.title])
near_misses = st.lists(st.sampled_from([*"0159.,:- \nhmsdgbe", "ms", "9" * 40]), max_size=8).map("".join)


@seeded
@given(st.timedeltas(timedelta(microseconds=1), CENTURY))
def test_a_timedelta_and_its_seconds_are_the_same_duration(duration):
    assert (
        seconds(duration, "lease") == seconds(duration.total_seconds(), "lease") == duration.total_seconds()
    )


@pytest.mark.parametrize(
    "value",
    [
        True,
        "30",
        None,
        math.nan,
        math.inf,
        -1,
        timedelta(seconds=-1),
        CENTURY + timedelta(seconds=1),
        10**400,
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("allow_zero", [False, True])
def test_what_is_no_duration_is_refused_by_name(value, allow_zero):
    with pytest.raises(InvalidDefinition, match=r"^lease must be"):
        seconds(value, "lease", allow_zero=allow_zero)


@pytest.mark.parametrize(
    ("check", "zero"), [(seconds, 0), (seconds, timedelta()), (parse_duration, "0s"), (parse_megabytes, "0")]
)
def test_zero_passes_only_where_it_is_allowed(check, zero):
    assert check(zero, "headroom", allow_zero=True) == 0
    with pytest.raises(InvalidDefinition, match=r"^headroom must be"):
        check(zero, "headroom")


@seeded
@given(st.integers(), st.integers(0, 1000))
def test_whole_numbers_pass_up_to_their_bounds_and_no_further(minimum, width):
    bounds = {"minimum": minimum, "maximum": minimum + width}
    for value in bounds.values():
        assert whole(value, "cost_units", **bounds) == value
    for value in (minimum - 1, minimum + width + 1):
        with pytest.raises(InvalidDefinition, match=r"^cost_units must be at"):
            whole(value, "cost_units", **bounds)


@pytest.mark.parametrize("value", [True, 1.0, "1", None, 0, 2**63, pytest.param(10**5000, id="huge")])
def test_what_is_no_positive_64_bit_integer_is_refused_by_name(value):
    with pytest.raises(InvalidDefinition, match=r"^cost_units must be"):
        whole(value, "cost_units")


@pytest.mark.parametrize(
    ("text", "expected"),
    {"90": 90, "0.25": 0.25, ".5s": 0.5, "1.1h": 3960, "1H": 3600, "500ms": 0.5, "1 week\n": 604_800}.items(),
)
def test_durations_are_read_as_people_type_them(text, expected):
    assert parse_duration(text, "--lease") == expected


@seeded
@given(st.tuples(*[st.integers(1, 999)] * 5), st.sampled_from(["", " ", ", "]), padding, cases, st.booleans())
def test_the_parts_of_a_duration_add_up_however_they_are_spelled(numbers, gap, pad, case, in_full):
    names = {"days": "d", "hours": "h", "minutes": "m", "seconds": "s", "milliseconds": "ms"}
    parts = dict(zip(names, numbers, strict=True))
    text = gap.join(f"{n} {name}" if in_full else f"{n}{names[name]}" for name, n in parts.items())
    assert parse_duration(pad + case(text) + pad, "--lease") == timedelta(**parts).total_seconds()


@seeded
@given(st.integers(1, 16_000), st.sampled_from(["", " "]), padding, cases)
def test_sizes_are_read_however_they_are_spelled(number, gap, pad, case):
    for unit, size in {"": 1, "m": 1, "MB": 1, "Mi": 1, "g": 1024, "GiB": 1024, "gigabytes": 1024}.items():
        assert parse_megabytes(f"{pad}{number}{gap}{case(unit)}{pad}", "--max-memory-mb") == number * size


def test_a_fraction_of_a_megabyte_is_rounded_down():
    assert [parse_megabytes(text, "size") for text in ("1.5g", "0.1GB", "2047kb")] == [1536, 102, 1]


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_duration, text) for text in ("1h30", "1 30", "1.2.3", "1,5h", "1:30", "2 months", "1y", "1m1min")]
    + [(parse_megabytes, text) for text in ("1,500", "1.5", "943718400")],
)
def test_ambiguous_text_is_refused_as_such(parse, text):
    with pytest.raises(InvalidDefinition, match=r"^--flag is .* ambiguous"):
        parse(text, "--flag")


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_duration, text) for text in ("", "h", "-5", "nan", "inf", "1e3", "5 parsecs", "99999d", "2GB")]
    + [(parse_megabytes, text) for text in ("\n", "-1g", "1g 500m", "12 kb", "50%", "17tb", "9" * 5000)],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_wrong_text_is_refused_by_name(parse, text):
    with pytest.raises(InvalidDefinition, match=r"^--flag (must be|can't be negative)"):
        parse(text, "--flag")


@seeded
@given(st.text() | near_misses, st.sampled_from([parse_duration, parse_megabytes]))
def test_any_text_gives_a_usable_amount_or_one_short_printable_line(text, parse):
    try:
        assert 0 < parse(text, "--flag") <= CENTURY.total_seconds()
    except InvalidDefinition as error:
        assert str(error).startswith("--flag ")
        assert str(error).isprintable()
        assert len(str(error)) < 250
