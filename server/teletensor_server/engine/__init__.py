"""Runs ops and functions on TensorFlow. No other package of the worker imports it.

Start with `engine.py`, which sets TensorFlow up and holds what all contexts share. Then read
`kernels.py`, which turns an op's signature into a `Kernel` that an executor can run, and
`calls.py`, through which every function is called.

    The basics     engine, kernels, catalog (the ops on offer), resources (a context's named
                   state), sizing and views (the memory that results take), private (TensorFlow's
                   private API)
    Functions      traced (a client's graph), functions (our graphs to TensorFlow's), graph_reader
                   (the reverse), graph_tasks (gradients and shapes), nodes (editing a FunctionDef),
                   calls
    Rewrites       summation, folding, read_order, passes (the operator's own), nan_check
    XLA            xla_marks, xla_cache, xla_constants, xla_loops, compilable
    Safety         screening (the op policy), serialized, foreign (graphs written elsewhere)
    Models         saved_models, meta_graphs, model_functions, ref_variables, saved_optimizers,
                   checkpoints, load_errors
    gpu/           makes ops on a GPU give what they give on a CPU
    guards/        refuses arguments that would crash a kernel
    host/          NumPy kernels, which stand in for TensorFlow's on a CPU
    stock/         the ops and functions of TensorFlow's own clients

Two kinds of graph appear here. Ours is the `pb.Graph` that clients send, whose values have numbers.
TensorFlow's are the FunctionDef and the GraphDef, where an *edge* is the string that names a value:
"node:output:0" in a function, "node:0" in a GraphDef, and "^node" for a control dependency.
"""
