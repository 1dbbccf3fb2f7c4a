import subprocess
import sys

import pytest

from tests.support.workers import ROOT


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_short_soak_loses_doubles_and_overspends_nothing():
    command = [sys.executable, "-m", "benchmarks.soak", "--minutes=0.5", "--load=0.15"]
    soak = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "Nothing was lost" in soak.stdout
