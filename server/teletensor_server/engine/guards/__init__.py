"""Refuses the arguments on which a kernel would abort, hang or exhaust the worker's memory.

`table.py` lists each op's conditions, in the terms of `conditions.py`, and `handles.py` has those
on what a resource holds. `guard.py` checks them. That happens before an eager op (`eager.py`),
inside a graph (`in_graphs.py`), or before a function is called (`at_call.py`, with the
values that `formulas.py` works out).
"""
