import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


def test_every_variant_learns_and_has_the_same_losses(cluster):
    losses = []
    for workers in (cluster[:1], cluster):
        command = [sys.executable, EXAMPLE, "--cluster", ",".join(workers)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert [float(each) >= 0.95 for each in re.findall(r"accuracy (\S+)", result.stdout)] == [
            True
        ] * 2
        losses += np.array(re.findall(r"loss (\S+)", result.stdout), float).reshape(2, -1).tolist()
    np.testing.assert_allclose(losses, [losses[0]] * 4, rtol=1e-2, atol=1e-4)
