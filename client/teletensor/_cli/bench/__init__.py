"""`teletensor bench`. Each contestant is a process that runs the same cases on request.

Start with `cases.py`, which has the cases and the `Contestant` interface. `ours` and `stock`
implement that for Teletensor and TensorFlow, `runner` starts them and takes the timings, and
`report` prints the table. `delay` is the proxy that stands in for a long link.
"""
