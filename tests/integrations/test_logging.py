import logging
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from queuety_async.integrations.logging import JobFilter

log = logging.getLogger("shop.orders")
SECRET = "4111-secret-1111"


@pytest.fixture
def filtered(caplog):
    caplog.set_level(logging.INFO, "shop")
    caplog.handler.addFilter(job_filter := JobFilter())
    yield caplog
    caplog.handler.removeFilter(job_filter)


def fields(record):
    return record.job_id, record.workflow_id, record.handler, record.step_name, record.attempt


async def test_a_handlers_own_records_get_its_ids_also_in_a_thread(app, filtered):
    @app.job
    def threaded():
        log.info("in a job")

    @app.step
    async def pack(state):
        log.info("in a step")

    job = await threaded.dispatch()
    run = await app.workflow("flow").then(pack, name="first").dispatch()
    await app.worker().flush()

    records = {record.message: fields(record) for record in filtered.records}
    assert records["in a job"] == (job.id, None, "threaded", None, 1)
    assert records["in a step"][1:] == (run.id, "pack", "first", 1)


def test_outside_a_job_the_fields_are_none_and_given_ones_are_kept(filtered):
    log.info("plain")
    log.info("mine", extra={"job_id": "print-7"})

    plain, mine = filtered.records
    assert fields(plain) == (None,) * 5
    assert mine.job_id == "print-7"


async def test_queuetys_own_records_have_ids_as_fields_and_no_payload(app, caplog):
    @app.job(max_attempts=1)
    async def job(card: str):
        raise ConnectionError("refused")

    @app.step(max_attempts=1)
    async def step(state):
        raise ConnectionError("refused")

    caplog.set_level(logging.DEBUG, "queuety")
    handle = await job.dispatch(SECRET)
    run = await app.workflow("flow").then(step).dispatch({"card": SECRET})
    await app.worker().flush()

    failures = {record.handler: record for record in caplog.records if record.levelno == logging.ERROR}
    assert (failures["job"].job_id, failures["job"].attempt) == (handle.id, 1)
    assert failures["step"].workflow_id == run.id
    assert SECRET not in repr([vars(record) for record in caplog.records])


class Card(pydantic.BaseModel):
    number: int


@dataclass
class Payment:
    number: Literal["visa", "amex"]


@pytest.mark.parametrize("model", [Card, Payment, dict[str, int]])
async def test_a_payload_that_does_not_fit_is_not_quoted_in_the_log(app, caplog, model):
    @app.step
    async def step(state: model): ...

    run = await app.workflow("flow").then(step).dispatch({"number": SECRET})
    await app.worker().flush()

    assert (await run.status()).status == "failed"
    assert "is buried" in caplog.text
    assert SECRET not in caplog.text
