"""The names that Keras takes from a backend. It imports `layer` and `trainer` by itself."""

import os

from keras.src.backend import config
from keras.src.backend.common.name_scope import name_scope

from keras_teletensor.src import distribution_lib, ops, random, rnn
from keras_teletensor.src.distribution_lib import device_scope
from keras_teletensor.src.symbolic import compute_output_spec
from keras_teletensor.src.variable import Variable

# Otherwise Keras would run callbacks on a thread that waits once for each metric of each step.
IS_THREAD_SAFE = False
SUPPORTS_COMPLEX_DTYPES = True
SUPPORTS_GRADIENT = True
SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_SPARSE_TENSORS = False

# 64-bit tensors stay so, as on TensorFlow. A backend has no other way yet to say that it has them.
config._X64_BACKENDS |= {"teletensor"}
if config.backend() == "teletensor" and not os.environ.get("KERAS_X64_MODE"):
    config.set_x64_mode("explicit_x64")

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "name_scope",
    "ops",
    "random",
    "rnn",
]
