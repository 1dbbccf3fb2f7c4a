"""Runs the Python examples of each page in order, on a database of the page's own."""

import ast
import asyncio
import importlib.util
import inspect
import os
import re
import secrets
import subprocess
import sys
import types
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import openai
import pytest
from prometheus_client import REGISTRY, CollectorRegistry

from tests.support.model_provider import provider_in_thread

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(<!-- not run.*\n+)?```python\n((?s:.*?))^```", re.MULTILINE)


def examples(page):
    text = page.read_text()
    # Blank lines in front keep a traceback's line numbers those of the page.
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in BLOCK.finditer(text)
        if not block[1]
    ]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if examples(page)]


@pytest.fixture
def database(queuety_dsn, monkeypatch):
    async def execute(sql):
        connection = await asyncpg.connect(queuety_dsn)
        await connection.execute(sql)
        await connection.close()

    name = f"page_{secrets.token_hex(4)}"
    run(execute(f"CREATE DATABASE {name}"))
    monkeypatch.setenv("QUEUETY_DSN", urlsplit(queuety_dsn)._replace(path=f"/{name}").geturl())
    yield
    run(execute(f"DROP DATABASE {name} WITH (FORCE)"))


@pytest.fixture
def provider(monkeypatch):
    """The SDKs' clients, as a page makes them, reach only this provider."""
    with provider_in_thread() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield provider


def run(coroutine):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(coroutine)


def as_case(page):
    marks = []
    if page.name == "frameworks.md":
        is_missing = not all(map(importlib.util.find_spec, ("agents", "langchain_openai", "langgraph")))
        skip = pytest.mark.skipif(is_missing, reason="scripts/test --frameworks installs what it needs")
        marks = [pytest.mark.slow, pytest.mark.frameworks, skip]
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES])
def test_the_examples_do_what_they_say(page, database, monkeypatch, request):
    if any("metered_client(" in source for source in examples(page)):
        request.getfixturevalue("provider")
    if any("app.blocking(" in source for source in examples(page)):
        # That keeps the app open until its process exits.
        subprocess.run([sys.executable, "-c", "".join(examples(page))], check=True)
    else:
        run_page(page, monkeypatch)


def run_page(page, monkeypatch):
    # Each page is a program of its own, so its metrics must not meet those of another.
    monkeypatch.setattr(REGISTRY, "register", CollectorRegistry().register)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for source in examples(page):
        code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if inspect.iscoroutine(outcome := eval(code, vars(module))):
            run(outcome)
    return module


@pytest.mark.slow
def test_the_tutorial_works_on_the_database_that_the_readme_has_used(database, monkeypatch):
    for page in ("README.md", "docs/tutorial.md"):
        run_page(ROOT / page, monkeypatch)


def test_each_refund_of_the_tool_loop_gets_its_own_answer(database, provider, monkeypatch):
    page = run_page(ROOT / "docs/how-to/tool-loop.md", monkeypatch)
    app, calls = page.app, [("refund", {"order": order}) for order in "ABA"]
    calls += [("search", {"query": 5}), ("search", {"words": "x"}), ("no such tool", {})]

    def model(body):
        results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        return "|".join(results) or calls

    async def main():
        page.client = openai.AsyncOpenAI(http_client=page.metered_client(app))
        first, second = [await asyncpg.connect(os.environ["QUEUETY_DSN"]) for _ in range(2)]
        async with app, page.client:
            chat = await page.agent.options(account="acme").dispatch("Refund A, B and A.")
            await app.worker().flush()
            asked = await page.open_questions(first, "acme")
            assert sorted(question for _, question in asked) == ["Refund A?", "Refund A?", "Refund B?"]
            assert await page.open_questions(first, "globex") == []
            for id, question in reversed(asked):
                assert not await page.decide(first, "globex", id, True)
                clicks = (page.decide(each, "acme", id, "B" in question) for each in (first, second))
                assert sorted(await asyncio.gather(*clicks)) == [False, True]
                await app.worker().flush()
            results = (await chat.result(timeout=0)).split("|")
        await asyncio.gather(first.close(), second.close())
        assert results[:3] == ["A person refused to refund A", "Refunded B", "A person refused to refund A"]
        assert [result.partition(":")[0] for result in results[3:]] == ["The tool failed"] * 3

    provider.model = model
    run(main())


def test_the_quickstart_gets_its_results_from_a_worker_process(database):
    command = [sys.executable, "-m", "queuety_async", "work", "examples.quickstart:app", "--max-jobs", "10"]
    with subprocess.Popen(command, cwd=ROOT) as worker:
        try:
            printed = subprocess.check_output(
                [sys.executable, "-m", "examples.quickstart"], cwd=ROOT, text=True
            )
        finally:
            worker.terminate()
    assert printed.strip() == str(list(range(10)))


@pytest.mark.slow
def test_the_manual_builds_with_no_warning(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True
    )
