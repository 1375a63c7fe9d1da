"""`keras.ops`, in the modules where Keras looks for them. Each op is as Keras documents it."""

from keras_teletensor.src.ops import (
    core as core,
    image as image,
    linalg as linalg,
    math as math,
    nn as nn,
    numpy as numpy,
)
from keras_teletensor.src.ops.core import *
