"""Linear algebra, as the Array API standard defines it. Leading axes are a stack of matrices."""

from teletensor._array.linalg.contractions import tensordot as tensordot, vecdot as vecdot
from teletensor._array.linalg.factorisations import *
from teletensor._array.linalg.matmul import matmul as matmul
from teletensor._array.linalg.matrices import *
from teletensor._array.rearranging import matrix_transpose as matrix_transpose
from teletensor._wire.errors import LinAlgError as LinAlgError
