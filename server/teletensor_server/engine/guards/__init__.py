"""Refuses the arguments on which a kernel would abort, hang or exhaust the worker's memory.

Start with `table.py`, which lists each op's conditions in the terms of `conditions.py`. To guard
another op, add a row there. `handles.py` has the conditions on what a resource holds.

`finder.py` gives each op its `Guard` (`guard.py`), which checks the conditions at one of three
times:

- before an eager op: `eager.py`;
- inside a graph: `in_graphs.py` picks the nodes, from what `edges.py` knows of their inputs, and
  `adder.py` adds the checks;
- before a function is called: `at_call.py`, with the values that `formulas.py` works out.
"""
