"""NumPy kernels, for where they beat TensorFlow's on a CPU."""
