"""A planner splits a question, an agent answers each part, and a person approves the result."""

import os
from datetime import timedelta
from pathlib import Path

from queuety_async import Abort, Queuety, Rate, State, current

from . import library, prompts
from .provider import ask, open_client, worst_case

MOST_AGENTS = 4
TOKENS_PER_MINUTE = int(os.environ.get("RESEARCH_TOKENS_PER_MINUTE", "60000"))

# Both limits hold over all runs and all workers.
app = Queuety(
    group_cost_budgets={"provider": 6},
    group_rate_limits={"provider": Rate(TOKENS_PER_MINUTE, per=60)},
    resources=open_client,
)


def next_call(prompt: str) -> State:
    """A prompt is written a step ahead, so that its tokens are known before its call is admitted."""
    tokens = worst_case(prompt)
    if tokens > TOKENS_PER_MINUTE:  # it would wait for ever
        raise Abort(
            f"A call may take {tokens} tokens, but RESEARCH_TOKENS_PER_MINUTE is {TOKENS_PER_MINUTE}."
        )
    return {"prompt": prompt, "tokens": tokens}


@app.step(concurrency_group="provider", rate_units="{tokens}")
async def call_model(state: State) -> State:
    return {"reply": await ask(state["prompt"])}


@app.step
async def prepare_plan(state: State) -> State:
    return next_call(prompts.plan(state["question"], MOST_AGENTS - 1))


@app.step
def assign_tasks(state: State) -> State:  # a plain def runs in a thread, so it may read files
    passages = library.read(Path(state["folder"]))
    # The user's own question is always a task, so a useless plan still leads to an answer.
    questions = prompts.questions_in(state["reply"], first=state["question"])[:MOST_AGENTS]
    tasks = [
        {"question": question, "passages": found}
        for question in questions
        if (found := library.search(passages, question))
    ]
    if not tasks:
        raise Abort(f"No .md or .txt file in {state['folder']} has a word of the question.")
    return {"tasks": tasks}


@app.step
async def prepare_answer(state: State) -> State:
    task = state["agent_task"]
    await current().emit(f"Researching: {task['question']}")
    sources = [passage["source"] for passage in task["passages"]]
    prompt = prompts.answer(task["question"], [passage["text"] for passage in task["passages"]])
    return next_call(prompt) | {"sources": sources}


@app.step
async def prepare_draft(state: State) -> State:
    findings = [finding for finding in state["agent_results"].values() if finding["reply"]]
    if not findings:
        failed = await app.workflows.list(parent_id=current().workflow_id, status="failed")
        raise Abort(f"No agent found an answer. {failed[0].error if failed else 'The model wrote nothing.'}")
    sources = sorted({source for finding in findings for source in finding["sources"]})
    prompt = prompts.answer(state["question"], [finding["reply"] for finding in findings])
    return next_call(prompt) | {"sources": sources}


@app.step
async def present_draft(state: State) -> State:
    draft = f"{state['reply'] or '(The model wrote nothing.)'}\n\nSources: {', '.join(state['sources'])}"
    await current().emit(f"\n{draft}")
    return {"draft": draft}


@app.step
async def publish(state: State) -> None:
    if state["review"].get("approved") is not True:
        raise Abort("The draft was rejected.")
    await current().put_artifact("report", state["draft"])


agent = app.workflow("agent").then(prepare_answer).then(call_model, cost_units=2, forget=["prompt"])

research = (
    app.workflow("research")
    .max_started_workflows(MOST_AGENTS)
    .then(prepare_plan)
    .then(call_model, name="plan", cost_units=1)
    .then(assign_tasks)
    .start_agents("tasks", agent, inherit_state=False)
    .wait_for_agents(mode="settled")  # an agent that fails leaves a gap, and the rest still count
    .then(prepare_draft)
    .then(call_model, name="write", cost_units=4)
    .then(present_draft)
    .wait_for_signal("approval", "review", timeout=timedelta(days=7))
    .then(publish)
)
