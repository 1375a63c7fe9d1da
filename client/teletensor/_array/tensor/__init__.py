"""Tensor's operators, and the methods that Python and the Array API standard call.

Tensor is defined in `_core`, which cannot import the array functions. So `import teletensor` calls
`operators.install` and `methods.install`, which set them on the class. Editors and type checkers
learn of them from `_core/tensor_api.py`, so a new method goes there too.

`iteration`, `pickling`, `complex_parts` and `shape_assignment` each implement one of those.
"""
