"""What the tests of files share."""

import uuid

import pytest


@pytest.fixture(params=[False, True], ids=["own", "remote"])
def remote(request):
    return request.param


@pytest.fixture
def folder(data_root):
    """Both the client and the workers can reach it, by the same path."""
    (made := data_root / f"dossier [é] {uuid.uuid4().hex}").mkdir()
    return made
