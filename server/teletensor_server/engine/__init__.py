"""The only package that runs TensorFlow."""
