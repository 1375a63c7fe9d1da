"""Linear algebra, for `teletensor.linalg` and the products in `teletensor` itself.

- `matmul` is the `@` operator, which the others build on. Start there.
- `contractions` has the other products that sum over axes, such as `tensordot` and `einsum`.
- `factorisations` has `cholesky`, `qr`, `svd` and `eig`, and what follows from them, as `solve`.
- `matrices` has norms, diagonals and the outer and cross products.
"""
