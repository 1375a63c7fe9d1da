"""Functions of functions that need both tapes and traces: `vmap`, `jacobian` and `remat`.

`vmap` (`mapping.py`) runs a function once under the handler in `batching.py`. The function sees
symbols with one example's shape, and the handler keeps the whole batch behind each. It turns each
op into ops on those by a rule in `rules/`, or else loops over the examples.
"""
