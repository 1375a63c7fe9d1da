"""Tracing: running Python code once to note its ops, which a worker then runs as one.

Start with `trace.py`, the handler that notes ops. They form a `Program` (`program`), which is
either replayed op by op or sent as a function (`compiled`).

- What users call: `function`, `graph`, `control` (`cond` and `while_loop`) and `loops` (`fori_loop`
  and `scan`).
- The loop behind those last two: `counted`, with its body in `turns`.
- Gradients of branches and loops: `control_gradients` and `counted_gradients`.
- Writes: `lost_writes` warns of those with no effect, and `atomic` makes an update one op.
"""

from teletensor._tracing import atomic as atomic  # It installs itself.
