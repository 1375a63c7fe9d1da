"""Ops that fail or block on the worker, and a line number for checking where errors point."""

import sys

import numpy as np

import teletensor as tt


def this_line():
    return sys._getframe(1).f_lineno


def failing():
    """A tensor whose op fails on the worker."""
    return tt.raw_ops.Reshape(tensor=tt.asarray([1.0, 2.0, 3.0]), shape=[2])


def variable(value):
    value = tt.asarray(value)
    handle = tt.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape)
    tt.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def read(handle, dtype=tt.float32):
    return tt.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


class Gate:
    """Blocks an executor until the test opens it."""

    def __init__(self):
        with tt.Executor() as self._executor:
            self._queue = tt.raw_ops.FIFOQueueV2(component_types=[tt.float32], shapes=[[]])
        self._executor.wait()

    def block(self):
        return tt.raw_ops.QueueDequeueV2(handle=self._queue, component_types=[tt.float32])[0]

    def open(self, value=1.0):
        with self._executor:
            tt.raw_ops.QueueEnqueueV2(handle=self._queue, components=[np.float32(value)])


def blocked_on(device):
    """A gate, and the result of an op that keeps the executor on `device` waiting for it."""
    with tt.device(device):
        return (gate := Gate()), gate.block()
