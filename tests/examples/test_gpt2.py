import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2.py"
# What `transformers` generates greedily.
TOKENS = [262, 3139, 286, 262, 4141, 2066, 13, 383, 3139, 286, 4881, 318, 262, 3139, 286, 262]


@pytest.mark.timeout(900)  # The first run downloads the weights.
@pytest.mark.parametrize("remote", [False, True])
def test_it_continues_as_transformers_does(cluster, remote):
    flags = ["--prompt", "The capital of France is", "--tokens", "16"]
    flags += ["--remote"] if remote else ["--cluster", ",".join(cluster)]
    result = subprocess.run([sys.executable, EXAMPLE, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    through = int(re.search(r"loaded with ([\d,]+) bytes", result.stdout)[1].replace(",", ""))
    assert through < 1e6 if remote else through > 3e8
    assert str(TOKENS) in result.stdout
    assert [result.stdout.count(f"task:{task}") for task in (0, 1)] == [3, 3]
    assert result.stdout.splitlines()[-1] == (
        "The capital of France is the capital of the French Republic. "
        "The capital of France is the capital of the"
    )
