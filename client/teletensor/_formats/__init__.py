"""Files of tensors, which the client and the worker read and write in the same way."""
