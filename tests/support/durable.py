"""What the tests of state folders have in common."""

import pytest

import teletensor as tt

# They restart workers, of which a wait warns.
MARKS = [
    pytest.mark.long,
    pytest.mark.linux,
    pytest.mark.timeout(400),
    pytest.mark.filterwarnings("ignore:worker .* (is not answering|has restarted|cannot reach)"),
]


def connect(*workers, **options):
    return tt.connect([each.address for each in workers], reconnect_timeout=150, **options)
