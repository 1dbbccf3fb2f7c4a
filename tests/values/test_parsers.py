import random
from datetime import UTC, datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from queuety_async import BudgetExceeded, InvalidDefinition, InvalidPayload, Queuety
from queuety_async.schedules.timing import checked_timing
from queuety_async.values.units import LONGEST_DURATION, MOST_MEGABYTES, parse_duration, parse_megabytes


def made_of(*pieces, most=10):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)


TEMPLATES = made_of("{", "}", "{{", "}}", "{a}", "{b.c}", "a", "b", ".", ":", "!", "[", "]", " ", "0", "\0")
AMOUNTS = made_of(
    "0", "1", "99999", ".", ",", " ", "-", "e", "h", "m", "ms", "s", "D", "gb", "K", "\n", "٣", "²"
)
CRON_FIELDS = made_of("*", "0", "1", "5", "31", "-", "/", ",", "L", "W", "#", "mon", "FEB", "²", most=3)
ARGUMENTS = st.one_of(st.integers(), st.text(max_size=3), st.none(), st.floats(0, 1))


@given(TEMPLATES, st.sampled_from(["concurrency_group", "cost_units"]), ARGUMENTS)
def test_any_template_is_refused_clearly_or_gives_a_storable_option(template, option, value):
    try:
        spec = Queuety().job(lambda a, b: None, **{option: template}).bind(value, {"c": value}).spec
    except (InvalidDefinition, InvalidPayload):
        return
    if option == "cost_units":
        assert spec.cost_units == value >= 1
    else:
        assert 0 < len(spec.concurrency_group) <= 255
        assert b"\0" not in spec.concurrency_group.encode()


@given(
    st.lists(st.sampled_from(["{a}", "{b}", "{{", "}}", "x", ":"]), min_size=1, max_size=20).map("".join),
    st.integers(-999, 999),
)
def test_a_template_is_filled_as_format_would(template, a):
    job = Queuety().job(lambda a, b: None, concurrency_group=template)
    assert job.bind(a, "{a}").spec.concurrency_group == template.format(a=a, b="{a}")


@given(AMOUNTS)
@example("9" * 100)
def test_any_text_is_a_sane_amount_or_is_refused_by_its_settings_name(text):
    for parse, most in ((parse_duration, LONGEST_DURATION), (parse_megabytes, MOST_MEGABYTES)):
        try:
            assert 0 < parse(text, "--it") <= most
        except InvalidDefinition as error:
            assert str(error).startswith("--it ")


@given(st.tuples(*[st.just("*") | CRON_FIELDS] * 5).map(" ".join))
def test_any_cron_ticks_or_is_refused_clearly(cron):
    now = datetime(2030, 1, 1, tzinfo=UTC)
    try:
        timing = checked_timing("s", None, cron, "UTC")
    except InvalidDefinition:
        return
    assert timing.next_after(now) > now


@given(made_of("*", "a", ":", "%", "\0", most=4))
def test_a_pattern_is_accepted_only_with_its_star_at_the_end(pattern):
    if not pattern or "*" in pattern[:-1] or {"\0", "\x01"} & set(pattern):
        with pytest.raises(InvalidDefinition):
            Queuety(group_cost_budgets={pattern: 1})
    else:
        Queuety(group_cost_budgets={pattern: 1})


async def test_a_group_gets_the_budget_of_its_exact_name_or_else_of_its_longest_pattern(app):
    chance, job = random.Random(1), app.job(lambda: None)

    def word(longest):
        return "".join(chance.choices("aA%_\\'é\U0010ffff", k=chance.randint(1, longest)))

    names = sorted({word(2) + chance.choice(["", "*", "*"]) for _ in range(60)} | {"*"})
    budgets = {name: units for units, name in enumerate(names, 1)}
    for name, units in budgets.items():
        await app.groups.set_budget(name, units)
    for group in (word(3) for _ in range(200)):
        candidates = [group, *(group[:length] + "*" for length in range(len(group), -1, -1))]
        with pytest.raises(BudgetExceeded) as refusal:
            await job.options(concurrency_group=group, cost_units=1000).dispatch()
        assert refusal.value.limit == next(budgets[name] for name in candidates if name in budgets)
