"""The usual parts of neural networks, a file for each family. Channels are the last axis."""
