"""Discrete Fourier transforms, as the Array API standard defines them."""

from teletensor._array.fourier import *
