"""SciPy's special functions, computed on the worker. SciPy itself looks for this module."""

from teletensor._array.special import *
