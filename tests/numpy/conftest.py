import pytest

import teletensor as tt


@pytest.fixture
def strict(cluster):
    with tt.connect(cluster, numpy="strict") as context:
        yield context
