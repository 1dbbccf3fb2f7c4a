import asyncio
import json
import os
import secrets
import sys
import textwrap
from dataclasses import dataclass

import pytest

from queuety_async.cli import main


@dataclass
class Answer:
    code: int
    out: str
    err: str

    def row(self, word):
        """The one line of the output that holds `word`, with single spaces."""
        [line] = [line for line in self.out.splitlines() if word in line]
        return " ".join(line.split())


class Terminal:
    """Runs `queuety` in this process, on a thread, so that the test's own loop goes on."""

    def __init__(self, capsys):
        self._capsys = capsys

    async def run(self, *arguments):
        self._capsys.readouterr()
        code = await asyncio.to_thread(main, [str(argument) for argument in arguments])
        return Answer(code, *self._capsys.readouterr())

    async def __call__(self, *arguments):
        answer = await self.run(*arguments)
        assert answer.code == 0, answer.err or answer.out
        return answer

    async def json(self, *arguments):
        return json.loads((await self(*arguments, "--json")).out)

    async def refusal(self, *arguments):
        """The one line that a mistake gets."""
        answer = await self.run(*arguments)
        assert answer.code != 0
        assert answer.out == ""
        [line] = answer.err.splitlines()
        assert line.startswith("Error: ")
        return line


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("QUEUETY_") and "TEST" not in name]:
        monkeypatch.delenv(name)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def offline(capsys):
    """The command, with no database configured."""
    return Terminal(capsys)


@pytest.fixture
def queuety(env, offline, monkeypatch):
    """The command, aimed at the test's schema."""
    monkeypatch.setenv("QUEUETY_DSN", env.dsn)
    monkeypatch.setenv("QUEUETY_SCHEMA", env.schema)
    return offline


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a user's module into the current directory, and returns its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source):
        name = f"users_{secrets.token_hex(4)}"
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        return name

    return write
