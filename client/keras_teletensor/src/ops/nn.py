"""`keras.ops.nn`. Keras makes those that are missing here out of the others."""

from keras_teletensor.src.ops.activations import *
from keras_teletensor.src.ops.convolutions import *
from keras_teletensor.src.ops.ctc import *
from keras_teletensor.src.ops.losses import *
from keras_teletensor.src.ops.statistics import *
