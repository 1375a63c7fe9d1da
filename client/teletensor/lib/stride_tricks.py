"""Has `sliding_window_view`, as NumPy's module of this name does."""

from teletensor._numpy.shaping import sliding_window_view as sliding_window_view
