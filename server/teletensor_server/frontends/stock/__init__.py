"""The protocol of `tf.distribute.Server`, for TensorFlow's own clients."""
