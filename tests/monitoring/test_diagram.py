from queuety_async.monitoring import Monitor, mermaid


async def test_a_workflow_is_drawn_with_its_loop_and_timeout(app):
    @app.step
    async def plan(state):
        return {}

    run = await (
        app.workflow("w")
        .then(plan)
        .wait_for_signal('o"k<b>', timeout=60, on_timeout="plan", name="review")
        .repeat_until("plan", state_key="done", name="again")
    ).dispatch({})
    assert mermaid(await Monitor(app).definition(run.id)).split("\n    ") == [
        "flowchart TD",
        'n0["plan"]',
        'n1["review<br>waits for signal o#34;k#60;b#62;"]',
        'n2["again<br>until done"]',
        'n3(["end"])',
        "n0 --> n1",
        "n1 --> n2",
        "n2 --> n3",
        'n1 -->|"timeout"| n0',
        'n2 -->|"repeat"| n0\n',
    ]


async def test_a_machine_is_drawn_with_its_events(app):
    door = app.machine("door").state("open").on("shut", "gone").after(7200, "gone")
    machine = await door.state("gone", terminal="completed").dispatch({})
    assert mermaid(await Monitor(app).definition(machine.id)).split("\n    ")[1:] == [
        'n0["open"]',
        'n1(["gone<br>completed"])',
        'n0 -->|"shut"| n1',
        'n0 -->|"after 2h"| n1\n',
    ]
