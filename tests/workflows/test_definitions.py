import hashlib
import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from queuety_async import SchemaMismatch
from queuety_async.workflows.engine.definition import read_definition
from tests.workflows import every_kind as source
from tests.workflows.every_kind import child, every_kind, plan
from tests.workflows.scenes import settle, step_of

GOLDEN = Path(__file__).parent / "golden"
DOCUMENT = (GOLDEN / "every_kind.json").read_text(encoding="utf-8")
HASH = (GOLDEN / "every_kind.sha256").read_text().strip()


def test_the_stored_form_and_its_hash_never_change():
    assert json.loads(every_kind.definition.document) == json.loads(DOCUMENT)
    assert every_kind.definition_hash == HASH
    assert hashlib.sha256(every_kind.definition.document.encode()).hexdigest() == HASH


def test_a_stored_definition_reads_back_as_it_was_declared():
    assert read_definition(DOCUMENT) == every_kind.definition
    assert read_definition(DOCUMENT).hash == HASH


def test_the_hash_is_the_same_in_another_process():
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, source.__file__], env=environment, text=True).strip() == HASH
    )


def test_the_hash_leaves_out_the_key_the_tags_and_the_way_it_was_typed():
    assert child.idempotency_key("k").tags(a="b").definition_hash == child.definition_hash
    assert (
        child.max_spend(1).max_transitions(2).delay(60).definition_hash
        == child.delay(timedelta(minutes=1)).max_transitions(2).max_spend(1).definition_hash
    )


def test_the_hash_follows_options_and_children():
    children = [child, child.then(plan), child.then(plan, cost_units=3), child.then(plan, name="other")]
    assert len({child.run_workflow(each).definition_hash for each in children}) == 4


@pytest.mark.parametrize(
    ("old", "new"), [('"format": 1', '"format": 2'), ('"kind": "delay"', '"kind": "nap"')]
)
def test_a_definition_of_a_later_release_is_refused(old, new):
    with pytest.raises(SchemaMismatch, match="'every_kind' was stored by a later release"):
        read_definition(DOCUMENT.replace(old, new))


async def test_a_run_dispatched_before_a_deploy_finishes_as_it_was_defined(app, open_app):
    old_child = app.workflow("child").then(step_of(app, "ship", cost_units=2))
    old = app.workflow("order").version("v1").wait_for_signal("paid").run_workflow(old_child)
    run = await old.dispatch()

    deployed = await open_app()
    ship = step_of(deployed, "ship", {"shipped": True}, cost_units=9)
    audit = step_of(deployed, "audit")
    new_child = deployed.workflow("child").then(audit).then(ship)
    await deployed.workflow("order").version("v2").wait_for_signal("never").run_workflow(new_child).dispatch()
    await deployed.signal(run.id, "paid")

    status = await settle(deployed, run)
    assert (status.status, status.state, audit.calls) == ("completed", {"shipped": True}, [])
    assert (status.definition_version, status.definition_hash) == ("v1", old.definition_hash)
    [shipment] = await app.workflows.list(parent_id=run.id)
    assert shipment.budget.cost_units == 2
