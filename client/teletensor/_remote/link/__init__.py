"""One worker's numbered stream of instructions, and the waits on it. Nothing here does I/O.

Start with `link.py`, and `states.py` beside it.
"""
