import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *flags):
    command = [sys.executable, EXAMPLES / name, *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("flags", [[], ["--traced"]])
def test_data_parallel(cluster, flags):
    output = run("data_parallel.py", "--cluster", ",".join(cluster), *flags)
    losses = [[float(x) for x in row.split()[1:]] for row in output.splitlines()[1:-1]]
    assert all(one == pytest.approx(many, rel=1e-3) for one, many in losses)
    assert losses[-1][1] < losses[0][1] / 2
    gradients, received = (int(n.replace(",", "")) for n in re.findall(r"(\S+) bytes", output))
    assert received < gradients / 30  # Less than one step's.


@pytest.mark.parametrize("steps", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_parameter_server(cluster, steps):
    output = run("parameter_server.py", "--cluster", cluster[0], "--steps", str(steps))
    assert f"4 trainers made {4 * steps:,} steps" in output
    assert float(re.search(r"within (\S+)", output)[1]) < 1e-3
