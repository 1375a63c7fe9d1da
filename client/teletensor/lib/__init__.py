"""Where NumPy keeps a few of its functions, for code that looks for them there."""

from teletensor.lib import stride_tricks as stride_tricks
