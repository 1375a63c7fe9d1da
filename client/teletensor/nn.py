"""The usual parts of neural networks."""

from teletensor._array.nn import *
