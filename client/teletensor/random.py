"""Random numbers, made on the worker."""

from teletensor._array.random import *
