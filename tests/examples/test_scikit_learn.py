import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "scikit_learn.py"


def test_it_classifies_digits_on_the_worker(cluster):
    command = [sys.executable, EXAMPLE, "--cluster", cluster[0]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "/job:worker" in result.stdout
    assert float(result.stdout.split()[-1]) > 0.85
