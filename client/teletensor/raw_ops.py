"""Every op of the worker's TensorFlow, with the keywords of `tf.raw_ops`.

The definitions come from the worker, so the names exist once a context is open.
"""

from teletensor._core import raw_ops as _raw_ops


def __getattr__(name: str) -> _raw_ops.RawOp:
    return _raw_ops.find(name)


def __dir__() -> list[str]:
    return _raw_ops.names()
