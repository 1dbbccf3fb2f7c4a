import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import queuety_async.cli
from queuety_async.cli.root import COMMANDS, load

REFERENCE = Path(__file__).parents[2] / "docs" / "reference" / "commands.md"


def every_command():
    for name in COMMANDS:
        command = load(name)
        if hasattr(command, "commands"):
            yield from ((f"{name} {inner}", each) for inner, each in command.commands.items())
        else:
            yield name, command


def flags(command):
    return {
        flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")
    }


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_imports_no_engine():
    script = "import sys; from queuety_async.cli import main; main(['--help']); print(*sys.modules)"
    assert not {"asyncpg", "queuety_async.app", "rich", "pydantic"} & set(python("-c", script).split())


def test_the_package_runs_as_the_command():
    assert re.fullmatch(r"queuety \d+\.\d+\S*\n", python("-m", "queuety_async", "--version"))


def test_the_shell_completes_commands_inside_a_group():
    words = {"_QUEUETY_COMPLETE": "complete_bash", "COMP_WORDS": "queuety workflow si", "COMP_CWORD": "2"}
    assert python("-m", "queuety_async", **words).split() == ["signal"]


async def test_a_group_alone_lists_its_commands(offline):
    assert COMMANDS.keys() <= set((await offline()).out.split())
    assert {"signal", "set-limits", "export"} <= set((await offline("workflow")).out.split())


async def test_a_command_explains_itself_with_no_database(offline):
    assert "--lease TIME" in (await offline("work", "--help")).out
    assert "--json" in (await offline("job", "dispatch", "-h")).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["jobs", "list"], "Did you mean 'job'?"),
        (["job", "list", "--stauts", "buried"], "--status"),
        (["job", "show"], "ID"),
        (["job", "show", "seven"], "ID"),
        (["job", "list"], "queuety db start"),
        (["job", "list", "--dsn", ""], "--dsn is empty"),
        (["job", "list", "--schema", "a b"], "'a b'"),
    ],
)
async def test_a_mistake_gets_one_line(offline, arguments, cause):
    assert cause in await offline.refusal(*arguments)


async def test_a_dsn_in_the_wrong_place_does_not_show_its_password(offline):
    for command in (["job", "list"], ["work"], ["job", "show"]):
        assert "hunter2" not in await offline.refusal(*command, "postgresql://me:hunter2@db/app")


def test_every_command_that_reports_takes_json():
    without = {name for name, command in every_command() if "--json" not in flags(command)}
    assert without == {"demo", "work", "dashboard"}


def test_the_reference_covers_every_command_flag_and_variable():
    text = REFERENCE.read_text()
    sections = dict(re.findall(r"^## `queuety (\w+)`\n(.*?)(?=^## |\Z)", text, re.M | re.S))
    assert sections.keys() == COMMANDS.keys()
    shared = text[: text.index("## `queuety ")]
    source = "".join(path.read_text() for path in Path(queuety_async.cli.__file__).parent.rglob("*.py"))
    variables = set(re.findall(r"QUEUETY_[A-Z_]+", source))
    known = {"--help", "-h", "--version", "--install-completion", "--show-completion"}
    for name, command in every_command():
        group, _, inner = name.partition(" ")
        assert re.search(rf"`{inner}[ `]", sections[group]) or not inner, name
        assert flags(command) <= set(re.findall(r"-[\w-]+", shared + sections[group])), name
        known |= flags(command)
        for each in command.params:
            variables.update([each.envvar] if isinstance(each.envvar, str) else each.envvar or ())
    assert variables == set(re.findall(r"QUEUETY_[A-Z_]+", text))
    assert set(re.findall(r"--[a-z][\w-]+", text)) <= known
