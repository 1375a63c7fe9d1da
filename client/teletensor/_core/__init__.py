"""Tensors, handles, scopes and nests, and the one path that every op takes.

Start with `tensor.py` and `dispatch.py`. Nothing here knows of workers: `device.py` says what the
core needs of a context and its devices, and `_remote` provides it.
"""
