"""The worker's two processes: the engine's, and a supervisor that imports no TensorFlow.

Start with `serve` in `supervisor.py`, which is `teletensor serve`. The supervisor reads the
settings, reserves the ports (`ports.py`), makes a temporary folder (`scratch.py`) and forks the
engine. It starts another if that dies, and it answers signals.

`engine_process.py` is the child. It confines its own file access (`landlock.py`), starts TensorFlow
and the frontends, and serves until it is told to stop. It gives freed memory back through
`allocator.py`. The two talk through `channel.py`, and both log through `logs.py`.
"""
