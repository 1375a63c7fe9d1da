"""NumPy kernels, for where they beat TensorFlow's on a CPU.

Start with `kernel.py`, which says what a `HostKernel` is, and `table.py`, which gives each op and
dtype its kernel. To add one, write the function and add a row there. A kernel may decline any
arguments, and TensorFlow's then gives the result or the error.

    The kernels    elementwise, reductions, slices, assembly, linalg, gradients, masks, sorting,
                   histograms
    Large arrays   blocks (cuts them, and shares the blocks among the cores), chains (runs several
                   kernels on each block in turn)
    Machine code   routines (decides when to compile elementwise ops into one loop, and calls it),
                   routine_code (writes that loop for LLVM)
"""
