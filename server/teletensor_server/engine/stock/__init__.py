"""What serving TensorFlow's own clients needs of TensorFlow."""
