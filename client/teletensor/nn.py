"""The usual parts of neural networks."""

from teletensor._array.nn.activations import *
from teletensor._array.nn.attention import *
from teletensor._array.nn.convolutions import *
from teletensor._array.nn.images import *
from teletensor._array.nn.losses import *
from teletensor._array.nn.normalization import *
from teletensor._array.nn.pooling import *
from teletensor._array.nn.selection import *
from teletensor._tracing.recurrent import *
