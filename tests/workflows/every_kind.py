"""A definition with every kind of step and every setting. Run, it prints its hash."""

from datetime import timedelta

from queuety_async import SELF, Queuety

app = Queuety("postgresql:///unused")


@app.step(queue="providers", cost_units=2)
async def plan(state):
    return None


@app.step(concurrency_group="tenant:{tenant}", rate_units="{item.tokens}")
async def work(state, item):
    return None


child = app.workflow("child").then(plan)
every_kind = (
    app.workflow("every_kind")
    .version("v1")
    .max_transitions(1)
    .max_for_each_items(2)
    .max_state_bytes(3000)
    .max_cost_units(4)
    .max_started_workflows(5)
    .max_spend(6)
    .max_tree_cost_units(7)
    .max_tree_spend(8)
    .max_tree_workflows(9)
    .must_complete_within(timedelta(hours=1))
    .defaults(max_attempts=5, backoff=[1, 2.5])
    .then(plan, compensate=plan, forget={"a", "b", "c", "żółć"}, timeout=10, priority="high")
    .parallel([plan, plan], cost_units=0)
    .for_each("items", work, "results", mode="quorum", quorum=2, reducer=work, concurrency_limit=3)
    .delay(1.5)
    .repeat_until("plan", "verdict", "good", max_iterations=3)
    .repeat_until("plan", condition=plan)
    .wait_for_signal(
        "go", "why", match_payload={"ok": True}, correlation_key="id", timeout=5, on_timeout="end"
    )
    .wait_for_signals(["a", "b"], "any")
    .run_workflow(child, "inner")
    .start_workflows("items", SELF, inherit_state=False)
    .wait_for_workflows([1, 2], "settled")
    .start_agents("items", child)
    .wait_for_agents()
    .end()
    .on_failure(plan)
    .on_cancel(plan, queue="cleanup")
)

if __name__ == "__main__":
    print(every_kind.definition_hash)
