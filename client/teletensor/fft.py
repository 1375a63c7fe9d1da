"""Discrete Fourier transforms, as the Array API standard and NumPy define them."""

from teletensor._array.fourier import *
from teletensor._numpy.fourier import *
