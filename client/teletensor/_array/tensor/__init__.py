"""Tensor's operators, its methods and NumPy's protocols.

Tensor is defined in `_core`, which cannot import the array functions. So `import teletensor` calls
`operators.install` and `methods.install`, which set them on the class. Editors and type checkers
learn of them from `_core/tensor_api.py`, so a new method goes there too.

`ufuncs` answers calls such as `np.exp(x)`, and `shape_assignment` is the setter of `x.shape`.
"""
