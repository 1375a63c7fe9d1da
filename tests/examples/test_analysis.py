import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "analysis.py"


@pytest.mark.long
def test_it_finds_the_heat_wave_in_a_store_that_the_worker_cannot_hold(tmp_path):
    result = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    store, worker, _, peak, traffic = map(
        float, re.findall(r"\d+\.?\d*", result.stdout.replace(",", ""))
    )
    assert store >= 2 * worker and 2.8 < peak < 3.5 and traffic < 1e6
    assert (tmp_path / "anomaly.png").read_bytes().startswith(b"\x89PNG")
