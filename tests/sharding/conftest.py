import pytest

import teletensor as tt


@pytest.fixture
def mesh(ctx):
    """Three devices over two workers."""
    return tt.Mesh(ctx.devices)


@pytest.fixture
def wide_ctx(cluster):
    """Four devices that act as four workers, so that collectives run between them all."""
    with tt.connect([cluster[0]] * 4) as context:
        yield context


@pytest.fixture
def square(wide_ctx):
    return tt.Mesh(wide_ctx.devices, {"data": 2, "model": 2})
