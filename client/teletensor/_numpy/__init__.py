"""NumPy's functions beyond the Array API standard, and the hooks by which NumPy finds them.

All are built from the functions in `_array`, so gradients, tracing and meshes come with them. Where
`_array` has a function of the same name, the one here adds NumPy's keywords, and `teletensor`
exports this one. A function that has the name of one of NumPy's needs no registering.

- `protocols` answers `np.median(x)` and `np.exp(x)`, as the context's `numpy` mode says. `adapting`
  matches NumPy's arguments to ours, and `fetching` lets NumPy compute on downloaded values.
- `ufuncs` lists the elementwise functions. `ufunc_calls` gives them keywords and methods, and
  `formulas` computes those that TensorFlow lacks.
- `keywords` has what the families share, and `methods` gives Tensor NumPy's methods.
- The other files are families of functions, each with an `__all__`.
"""
