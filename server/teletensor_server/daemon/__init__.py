"""The worker's two processes: the engine's, and a supervisor that imports no TensorFlow."""
