"""Gradients, and the optimizers that use them.

Start with `tape.py`. A tape is a handler that keeps a `Record` of each watched op (`records`), and
walks those backward. A record's gradient is a function that the program supplied (`rules`), or else
TensorFlow's own, which a worker describes as plain ops (`recipes`). `widening` sums 16-bit
gradients in `float32`.

`functional` (`tt.grad`) and `checker` are built on the tape. `optimizers` apply gradients, with
their state in `optimizer_state`, and `masters` for 16-bit variables.
"""
