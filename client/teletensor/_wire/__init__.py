"""What the client and the worker share: messages, codecs, names and errors."""
