"""Tensors, and the one path that every op takes."""
