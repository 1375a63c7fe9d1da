"""What every array function is built from. Start with `ops.py`.

- `ops` queues an op, and has `composite`, the decorator of a function of several ops.
- `shapes` checks arguments and works out shapes, in which a dimension or the rank may be unknown.
- `sizes` reshapes, fills and broadcasts with sizes that only the worker may know.
- `promotion` picks the dtype of a result, and `conversion` makes tensors of the program's data.
- `kernels` is the table of elementwise functions. `broadcasting` and `comparing` run its entries,
  and `composed` has the kernels that take several ops.
- `layouts` tracks the strides that NumPy would have, which decide whether a reshape is a view.
"""
