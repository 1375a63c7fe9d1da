"""Optimizers, on TensorFlow's fused kernels."""

from teletensor._autodiff.optimizers import *
