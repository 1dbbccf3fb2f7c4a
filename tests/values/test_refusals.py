import dataclasses
import re
from collections import OrderedDict
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from queuety_async import InvalidPayload, Queuety, current

NAN, DAY = float("nan"), date(2030, 1, 1)


class Text(str):
    pass


class Struct(msgspec.Struct):
    day: date
    extra: dict[str, Any]


@dataclasses.dataclass
class Data:
    day: date
    extra: dict[str, Any]


class Model(pydantic.BaseModel):
    day: date
    extra: dict[str, Any]
    scores: list[float] = []
    token: pydantic.SecretStr | None = None


def reordered():
    mapping = OrderedDict(a=1, b=2)
    mapping.move_to_end("a")
    return mapping


UNFIT = [
    NAN,
    float("inf"),
    float("-inf"),
    "a\ud800",
    {"\udfff": 1},
    {1: "a", "1": "b"},
    {(1, 2): 0},
    {None: 0},
]
UNFIT += [object(), Text("a"), b"bytes", {1}, DAY, Decimal(1), 10**4000, msgspec.Raw(b"{"), reordered()]


@given(
    st.integers(0, len(UNFIT) - 1), st.lists(st.integers(0, 3) | st.sampled_from(["a", "b c"]), max_size=8)
)
def test_what_json_cannot_hold_is_refused_with_its_path(which, keys):
    value, path = UNFIT[which], ""
    for key in keys:
        value = [*range(key), value] if isinstance(key, int) else {"fine": 1, key: value}
        path = (".a" if key == "a" else f"[{key!r}]") + path
    with pytest.raises(InvalidPayload, match=re.escape(f"at $.value{path}, ")):
        Queuety().job(lambda value: None).bind(value)


@pytest.mark.parametrize("kind", [Struct, Data, Model])
@pytest.mark.parametrize("unfit", [NAN, DAY, "\ud800", {1: 1, "1": 2}], ids=ascii)
def test_a_model_hides_nothing_that_would_come_back_changed(kind, unfit):
    async def handler(value: kind): ...

    job = Queuety().job(handler)
    job.bind(kind(day=DAY, extra={"it": 1}))
    with pytest.raises(InvalidPayload, match=r"\$\.value\.extra\.it, "):
        job.bind(kind(day=DAY, extra={"it": unfit}))


@pytest.mark.parametrize("field", [{"scores": [NAN]}, {"token": "hunter2"}])
def test_what_pydantic_would_blank_or_mask_is_refused(field):
    with pytest.raises(InvalidPayload, match=next(iter(field))) as refusal:
        Queuety().job(lambda value: None).bind(Model(day=DAY, extra={}, **field))
    assert "hunter2" not in str(refusal.value)


def test_only_an_annotation_that_restores_a_value_admits_it():
    async def handler(day: date | None = None, loose: Annotated[dict[str, Any], "doc"] | None = None): ...

    job = Queuety().job(handler)
    job.bind(day=DAY)
    with pytest.raises(InvalidPayload, match=r"\$\.loose\.day.*annotate"):
        job.bind(loose={"day": DAY})


@pytest.mark.parametrize(
    ("annotation", "fits", "loose"),
    [
        (tuple[date, Any], (DAY, 1), (DAY, DAY)),
        (list[tuple[Any, date]] | None, [(1, DAY)], [(DAY, DAY)]),
        (tuple[tuple[date, dict], ...], ((DAY, {}),), ((DAY, {"a": DAY}),)),
        (dict[date, Any], {DAY: 1}, {DAY: DAY}),
    ],
)
def test_an_annotation_admits_a_value_only_in_the_places_that_it_restores(annotation, fits, loose):
    async def handler(value: annotation): ...

    job = Queuety().job(handler)
    job.bind(fits)
    with pytest.raises(InvalidPayload, match=r"\$\.value\[.*annotate"):
        job.bind(loose)


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidPayload, match="nested deeper"):
        Queuety().job(lambda value: None).bind(loop)


async def test_every_way_in_refuses_with_the_path_and_stores_nothing(app):
    bad, path = {"rows": [0, NAN]}, r"\$\.rows\[1\]"
    flow, machine = app.workflow("flow").wait_for_signal("go"), app.machine("m").state("a").on("go", "a")
    run, live = await flow.dispatch({}), await machine.dispatch({})
    for call in (flow.dispatch(bad), machine.dispatch(bad), run.signal("go", bad), live.send("go", bad)):
        with pytest.raises(InvalidPayload, match=path):
            await call
    assert (len(await app.workflows.list()), (await run.export())["signals"]) == (1, [])

    @app.step
    async def store(state):
        context = current()
        calls = [context.emit(bad), context.progress(bad), context.put_artifact("a", bad)]
        for call in (*calls, context.checkpoint("c", lambda: bad)):
            with pytest.raises(InvalidPayload, match=path):
                await call
        return bad

    run = await app.workflow("storing").then(store).dispatch({})
    assert await app.worker().flush() == 1
    status = await run.status()
    assert (status.status, status.state, await run.artifacts()) == ("failed", {}, {})
    assert re.search(f"output of 'store'.*{path}", status.error)


def test_an_offset_that_would_be_rounded_is_refused():
    async def handler(when: datetime): ...

    local_mean_time = timezone(timedelta(minutes=19, seconds=32))
    with pytest.raises(InvalidPayload, match=r"at \$.when, .*whole minutes"):
        Queuety().job(handler).bind(datetime(1900, 1, 1, tzinfo=local_mean_time))
