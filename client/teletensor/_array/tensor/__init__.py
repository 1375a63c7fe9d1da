"""What a Tensor gets from this package: its operators, its methods and NumPy's protocols."""
