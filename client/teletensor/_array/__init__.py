"""Array functions and operators, made of TensorFlow's ops."""
