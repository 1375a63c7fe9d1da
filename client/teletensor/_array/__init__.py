"""The array functions, Tensor's operators and `Variable`, all made of TensorFlow's ops.

An array function checks its arguments, works out the dtype and the shape of its result, and queues
ops. It does not wait for the worker. To see how, start with `stack` in `joining.py`, and then read
`rules/ops.py`.

- `rules/` has what every function is built from: ops, shapes, sizes and promotion.
- `tensor/` gives Tensor its operators and methods.
- The public functions are in families: `creation`, `elementwise`, `reductions`, `joining`,
  `rearranging`, `sorting`, `linalg/`, `fourier`, `random`, `special`, `nn` and a few smaller ones.
  A name in a family's `__all__` is exported by `teletensor`, or by a module such as
  `teletensor.fft`.
- `x[key]` starts in `basic_indexing`, which handles the usual keys as `boxes` and leaves the rest
  to `indexing`. That picks among `slicing`, `dynamic_slices`, `masks` and `scatters`.
- `views` and `writes` make tensors act as NumPy's mutable arrays, although a value on a worker
  never changes. A `Variable` is the exception: `variable` and `updates` change it in place.

A worker can fuse ops, and reuse memory, only once the client has freed the tensors in between. So a
function should not keep a large temporary in a local variable for longer than it needs it.
"""
