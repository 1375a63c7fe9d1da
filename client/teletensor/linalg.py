"""Linear algebra, as in the Array API standard and NumPy. Leading axes are a stack of matrices."""

from teletensor._array.linalg.contractions import tensordot as tensordot
from teletensor._array.linalg.factorisations import *
from teletensor._array.linalg.matrices import *
from teletensor._array.rearranging import matrix_transpose as matrix_transpose
from teletensor._numpy.linalg import *
from teletensor._numpy.products import matmul as matmul, vecdot as vecdot
from teletensor._wire.errors import LinAlgError as LinAlgError
