import pytest

from queuety_async import END, SELF, InvalidDefinition, Queuety

app = Queuety("postgresql:///unused")
empty = app.workflow("flow")


@app.step
async def plain(state):
    return None


@app.step
async def branch(state, item):
    return None


@app.job
async def a_job():
    return None


one = empty.then(plain)


def names(workflow):
    return [step.name for step in workflow.definition.steps]


def test_every_call_returns_a_new_definition_and_leaves_the_old_one():
    before = one.definition_hash
    changed = [
        one.then(plain),
        one.max_cost_units(3),
        one.version("v2"),
        one.defaults(queue="q"),
        one.on_failure(plain),
        one.must_complete_within(5),
    ]
    assert len({before, *(each.definition_hash for each in changed)}) == 7
    assert (names(one), one.definition.limits, one.definition_hash) == (["plain"], {}, before)


def test_a_key_or_tags_do_not_stick_to_the_definition_they_came_from():
    tagged = one.tags(tenant="a")
    tagged.tags(region="eu").idempotency_key("k")
    assert (one.bind().tags, tagged.bind().tags, tagged.bind().key) == (None, {"tenant": "a"}, None)


def test_default_names_come_from_handlers_and_signals_and_are_made_unique():
    flow = one.then(plain, name="plain_2").then(plain).wait_for_signal("go").wait_for_signal("go")
    assert names(flow) == ["plain", "plain_2", "plain_3", "go", "go_2"]


def test_a_mode_may_be_typed_in_either_case():
    assert (
        empty.for_each("items", branch, mode="Settled").definition_hash
        == empty.for_each("items", branch, mode="settled").definition_hash
    )


REFUSED_AT_THE_CALL = {
    "already has a step named 'plain'. Choose another": lambda: one.then(plain, name="plain"),
    "already has a step named '<end>'": lambda: one.then(plain, name=END),
    "Decorate the function with @app.step": lambda: empty.then(lambda state: None),
    "'a_job'> is not a step": lambda: empty.then(a_job),
    r"'branch' is called with \(state\) here": lambda: empty.then(branch),
    r"'branch' is called with \(state\)": lambda: empty.then(plain, compensate=branch),
    r"'plain' is called with \(state, item\)": lambda: empty.for_each("items", plain),
    r"'plain' is called with \(state, aggregate\)": lambda: empty.for_each("items", branch, reducer=plain),
    "'plain' has no option 'cost'. It takes .*cost_units": lambda: empty.then(plain, cost=2),
    "'plain' has no option 'name'": lambda: one.on_failure(plain, name="hook"),
    "no option 'cost_units'. It takes name, forget": lambda: empty.delay(1, cost_units=2),
    "'plain' has a concurrency_limit but no concurrency_group": lambda: empty.then(
        plain, concurrency_limit=2
    ),
    "defaults of 'flow' has a concurrency_limit": lambda: empty.defaults(concurrency_limit=2),
    "cost_units of the step 'plain'": lambda: empty.then(plain, cost_units=-1),
    "parallel in 'flow' takes a list of at least one": lambda: empty.parallel([]),
    "mode of 'branch' must be one of all, first_success": lambda: empty.for_each("items", branch, mode="any"),
    "'branch' must have both mode='quorum' and quorum=": lambda: empty.for_each("a", branch, mode="quorum"),
    "'branch' must have both": lambda: empty.for_each("items", branch, quorum=2),
    "quorum of 'branch'": lambda: empty.for_each("items", branch, mode="quorum", quorum=0),
    "'branch' needs 3 to succeed, but can have at most 2. Lower": lambda: empty.max_for_each_items(
        2
    ).for_each("items", branch, mode="quorum", quorum=3),
    "needs 2 to succeed, but can have at most 1": lambda: empty.wait_for_workflows(
        [7, 7], "quorum", quorum=2
    ),
    "needs 1 to succeed, but can have at most 0": lambda: empty.wait_for_workflows([], "first_success"),
    "a key of the state or a list of ids, not 7": lambda: empty.wait_for_workflows(7),
    "result_key can't be '_out'.* reserved": lambda: empty.for_each("items", branch, "_out"),
    "a key to forget can't be '_x'": lambda: empty.then(plain, forget=["_x"]),
    "a key to forget must be a non-empty string, not 5": lambda: empty.then(plain, forget=5),
    r"must jump to an earlier step \(plain\), not 'later'": lambda: one.repeat_until("later", "done"),
    "needs either state_key or condition": lambda: one.repeat_until("plain"),
    "needs either": lambda: one.repeat_until("plain", "done", condition=plain),
    "max_iterations": lambda: one.repeat_until("plain", "done", max_iterations=0),
    "'go' has on_timeout but no timeout": lambda: one.wait_for_signal("go", on_timeout="plain"),
    "a list of different names, not 'go'": lambda: one.wait_for_signals("go"),
    "a list of different names": lambda: one.wait_for_signals(["go", "go"]),
    "a signal's name must be a non-empty string": lambda: one.wait_for_signals([["go"]]),
    "inherit_state must be True or False": lambda: one.start_workflows("items", SELF, inherit_state="no"),
    "no option 'forgot'. It takes .*name, forget": lambda: empty.then(plain, forgot=["a"]),
    "must be a workflow or SELF, not 'flow'": lambda: one.run_workflow("flow"),
    "can't have an idempotency key": lambda: one.start_workflows("items", one.idempotency_key("k")),
    "'flow' has no step": lambda: one.run_workflow(empty),
    "can't be 'start_item_index'": lambda: one.start_workflows("items", SELF, payload_key="start_item_index"),
    "max_cost_units": lambda: one.max_cost_units(0),
    "max_transitions": lambda: one.max_transitions(True),
    "max_tree_spend": lambda: one.max_tree_spend(-1),
    "delay": lambda: one.delay(-1),
    "the limit is 255": lambda: one.idempotency_key("k" * 256),
}


@pytest.mark.parametrize("message", REFUSED_AT_THE_CALL)
def test_a_wrong_call_is_refused_at_once(message):
    with pytest.raises(InvalidDefinition, match=message):
        REFUSED_AT_THE_CALL[message]()


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (empty, "'flow' has no step. Each builder call returns a new definition"),
        (
            one.wait_for_signal("go", timeout=1, on_timeout="nowhere"),
            "'go' of 'flow' leads to 'nowhere', which is none of: plain, go",
        ),
        (
            empty.for_each("items", branch, mode="quorum", quorum=3).max_for_each_items(2),
            "'branch' needs 3 to succeed, but can have at most 2",
        ),
    ],
)
def test_what_only_the_whole_definition_shows_is_refused_before_any_run(workflow, message):
    with pytest.raises(InvalidDefinition, match=message):
        workflow.bind({})


@pytest.mark.parametrize("function", [lambda: None, lambda state, item, more: None])
def test_a_step_that_no_role_could_call_is_refused_by_the_decorator(function):
    with pytest.raises(InvalidDefinition, match="'odd' must take the state"):
        app.step(name="odd")(function)
