"""Runs a test file's functions on our backend. This process has Keras on TensorFlow."""

import os
import pickle

import pytest

from tests.support.workers import run_python

PROGRAM = """
import importlib, pickle, sys
with open(sys.argv[1], "rb") as file:
    module, name, args, with_tensorflow = pickle.load(file)
if not with_tensorflow:
    sys.modules["tensorflow"] = None
result = getattr(importlib.import_module(module), name)(*args)
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""


@pytest.fixture(scope="module")
def on_backend(cluster, tmp_path_factory):
    """Calls a function in a process that has only the variables, and by default no TensorFlow."""
    folder = tmp_path_factory.mktemp("keras")
    variables = {
        "KERAS_BACKEND": "teletensor",
        "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1",
        "KERAS_HOME": str(folder),
        "TELETENSOR_CLUSTER": ",".join(cluster),
    }

    def call(function, *args, status=0, with_tensorflow=False):
        request = function.__module__, function.__name__, args, with_tensorflow
        (folder / "call").write_bytes(pickle.dumps(request))
        done = run_python(PROGRAM, folder / "call", env=os.environ | variables)
        assert done.returncode == status, done.stderr
        return None if status else pickle.loads((folder / "call").read_bytes())

    return call
