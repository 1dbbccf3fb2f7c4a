from string import ascii_lowercase

from hypothesis import given
from hypothesis import strategies as st

from queuety_async.worker.claiming.keys import KeyRanges

LETTERS = ascii_lowercase[:10]
keys = st.sampled_from(LETTERS)


def between(start, end):
    return {key for key in LETTERS if start <= key < end}


@given(st.lists(st.tuples(st.booleans(), keys, keys)), keys, keys)
def test_key_ranges_act_as_a_set_of_keys(changes, start, end):
    ranges, model = KeyRanges(), set()
    for is_added, first, last in changes:
        (ranges.add if is_added else ranges.remove)(first, last)
        model = model | between(first, last) if is_added else model - between(first, last)
    assert {key for key in LETTERS if key in ranges} == model
    assert bool(ranges) == bool(model)
    assert [key for gap in ranges.gaps(start, end) for key in sorted(between(*gap))] == sorted(
        between(start, end) - model
    )
    assert ranges.ends_at(end) == (end not in model and chr(ord(end) - 1) in model)
    if start < end:
        assert ranges.overlaps(start, end) == bool(between(start, end) & model)
