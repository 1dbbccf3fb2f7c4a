"""A program that follows 0.1.0's manual keeps working."""

import subprocess

import pytest

from tests.docs import test_examples
from tests.docs.test_examples import database  # noqa: F401
from tests.support.workers import ROOT
from tests.upgrades.conftest import COMMIT_OF_0_1_0


def pytest_generate_tests(metafunc):
    command = ["git", "grep", "--name-only", "^```python", COMMIT_OF_0_1_0, "--", "README.md", "docs"]
    found = subprocess.check_output(command, cwd=ROOT, text=True).split()
    metafunc.parametrize("page", [name.partition(":")[2] for name in found])


@pytest.mark.slow
@pytest.mark.usefixtures("database")
def test_its_examples_run_unchanged(page, release_0_1_0, monkeypatch, request):
    test_examples.test_the_examples_do_what_they_say(release_0_1_0 / page, None, monkeypatch, request)
