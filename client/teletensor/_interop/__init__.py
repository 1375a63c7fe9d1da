"""Files, SavedModels, and the optional bridge to a TensorFlow in this process."""
