import re

import pytest

from tests.support.workers import run_python

PROGRAM = """
import runpy, sys
sys.modules["tensorflow"] = None
runpy.run_module("examples.keras_finetune", run_name="__main__")
"""


@pytest.mark.long
@pytest.mark.timeout(600)
def test_fine_tuning_beats_the_frozen_network(cluster):
    done = run_python(PROGRAM, "--epochs", "2", "--cluster", cluster[0], timeout=580)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"held-out accuracy \w+ fine-tuning: (.*)", done.stdout))
    assert 0.6 < before < after
    assert after > 0.93
