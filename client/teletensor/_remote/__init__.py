"""Contexts, and all that the client does to talk to workers.

From the bottom up: `link` is the protocol's logic, `transport` carries it, `tensors` has the values
on workers, `cluster` has the context, and `profiling` watches them all.
"""
