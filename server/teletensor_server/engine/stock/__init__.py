"""The engine's part in serving *stock* clients: unchanged TensorFlow programs, on its own protocol.

`frontends/stock` speaks that protocol. Start here with `library.py`, which holds a client's
functions and makes kernels of them and of its ops. `tensors.py` reads and writes TensorProtos.

A function can span tasks in two ways. If the caller has split it, our component has _Send and _Recv
nodes, which `channels.py` rewrites. If not, `splitting.py` splits it into plain functions.
"""
