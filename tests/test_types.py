import runpy
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_mypy_passes_the_right_calls_and_flags_each_wrong_one():
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", str(PROGRAM)],
        cwd=PROGRAM.parent.parent,
        capture_output=True,
        text=True,
    )
    faults = [line for line in done.stdout.splitlines() if PROGRAM.name in line]
    assert not faults, "\n".join(faults)
    assert "1 source file" in done.stdout, done.stdout + done.stderr


def test_the_typed_programs_definitions_are_valid():
    program = runpy.run_path(str(PROGRAM))
    assert all(program[name].bind({}) for name in ("research_run", "crawl", "chat"))
