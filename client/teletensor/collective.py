"""Collectives on the tensors of a `ParallelDevice`."""

from teletensor._devices.collectives import *
