from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queuety_async import InvalidDefinition, Queuety
from queuety_async.schedules.timing import checked_timing

ZONES = ["Europe/Warsaw", "America/New_York", "Australia/Lord_Howe", "America/Santiago", "Asia/Kathmandu"]
SPRING, AUTUMN = datetime(2030, 3, 31, 1, tzinfo=UTC), datetime(2030, 10, 27, 1, tzinfo=UTC)


def ticks(cron, zone, moment, count):
    timing = checked_timing("s", None, cron, zone)
    return [moment := timing.next_after(moment) for _ in range(count)]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("cron", ["30 0 * * *", "30 1 * * *", "15 2 * * *", "0 3 * * *"])
def test_a_nightly_cron_ticks_once_on_every_day_of_the_year(cron, zone):
    start = datetime(2029, 12, 31, 12, tzinfo=ZoneInfo(zone))
    days = [tick.astimezone(ZoneInfo(zone)).timetuple().tm_yday for tick in ticks(cron, zone, start, 365)]
    assert days == list(range(1, 366))


@pytest.mark.parametrize("change", [SPRING, AUTUMN])
def test_a_frequent_cron_keeps_its_pace_through_a_change_of_clocks(change):
    found = ticks("*/15 * * * *", "Europe/Warsaw", change - timedelta(hours=3), 24)
    assert {later - earlier for earlier, later in pairwise(found)} == {timedelta(minutes=15)}


@given(
    st.sampled_from([SPRING, AUTUMN]), st.integers(-7200, 7200), st.sampled_from(["30 2", "0 *", "*/20 2"])
)
def test_the_next_tick_is_the_same_from_whatever_moment_it_is_asked(change, offset, time):
    now, cron = change + timedelta(seconds=offset), f"{time} * * *"
    all_ticks = ticks(cron, "Europe/Warsaw", change - timedelta(hours=5), 12)
    assert ticks(cron, "Europe/Warsaw", now, 1) == [min(tick for tick in all_ticks if tick > now)]


@given(st.integers(1, 10**6), st.integers(0, 10**8))
def test_an_interval_keeps_its_phase_however_late_it_fires(every, late):
    now = SPRING + timedelta(seconds=late)
    tick = checked_timing("s", every, None, "UTC").next_after(now, SPRING)
    assert now < tick <= now + timedelta(seconds=every)
    assert not (tick - SPRING) % timedelta(seconds=every)


def test_cron_and_zones_are_read_as_people_type_them():
    assert ticks(" 0  3 * * mon\n", "europe/warsaw\n", SPRING, 1) == [datetime(2030, 4, 1, 1, tzinfo=UTC)]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({}, "either"),
        ({"every": 1, "cron": "* * * * *"}, "either"),
        ({"every": 0}, "more than 0"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "61 * * * *"}, "minute"),
        ({"cron": "0 0 30 2 *"}, "wrong cron"),
        ({"cron": "*/0 * * * *"}, "wrong cron"),
        ({"cron": "² * * * *"}, "wrong cron"),
        ({"every": 60, "timezone": "Mars/Olympus"}, "time zone"),
        ({"cron": "* * * * *", "timezone": "Mars/Olympus"}, "time zone"),
        ({"every": 1, "overlap": "queue"}, "overlap"),
    ],
)
def test_a_wrong_schedule_is_refused_by_name(options, why):
    app = Queuety()
    with pytest.raises(InvalidDefinition, match=rf"(?=.*'nightly')(?=.*{why})"):
        app.schedule("nightly", app.job(lambda: None).bind(), **options)


def test_what_cannot_be_fired_again_and_again_is_refused():
    app = Queuety()
    job, flow = app.job(lambda: None), app.workflow("flow").delay(1)
    app.schedule("taken", job.bind(), every=1)
    for name, call, why in [
        ("taken", job.bind(), "Two schedules"),
        ("unbound", job, "bind"),
        ("connected", job.options(connection=object()).bind(), "no connection"),
        ("keyed", flow.idempotency_key("k").bind({}), "only once"),
    ]:
        with pytest.raises(InvalidDefinition, match=why):
            app.schedule(name, call, every=1)
