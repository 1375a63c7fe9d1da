"""Optimizers, on TensorFlow's fused kernels."""

from teletensor._autodiff.clipping import *
from teletensor._autodiff.optimizers import *
