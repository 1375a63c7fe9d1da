"""`keras.ops.numpy`. Keras makes those that are missing here out of the others."""

from keras_teletensor.src.ops.arithmetic import *
from keras_teletensor.src.ops.arrays import *
from keras_teletensor.src.ops.creation import *
from keras_teletensor.src.ops.reductions import *
