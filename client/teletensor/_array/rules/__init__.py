"""What every array function is built from: shapes, sizes, promotion, broadcasting and kernels."""
