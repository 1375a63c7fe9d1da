"""Tensors that span several workers.

A `Mesh` is a device. An op on it goes to a *rule* (in `rules/`), which is ordinary code on the
inputs' parts. `running.py` records what a rule does as a *plan*, and replays that for later ops.
"""
