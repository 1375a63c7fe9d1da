"""The error classes, and their form on the wire.

There is a public class for each gRPC status code. A message carries only the code, so the finer
classes below are told apart by their text when `decode_error` reads it.
"""

import re
from typing import Any, ClassVar

import numpy as np
from grpc import StatusCode

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import is_native


class Error(Exception):
    """The base of all of Teletensor's errors. `code` is a `grpc.StatusCode`."""

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN


class CancelledError(Error):
    """The work was cancelled before it finished."""

    code = StatusCode.CANCELLED


class UnknownError(Error):
    """The cause fits no other class."""

    code = StatusCode.UNKNOWN


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong, whatever state the worker is in."""

    code = StatusCode.INVALID_ARGUMENT


class DeadlineExceededError(Error, TimeoutError):
    """A time limit passed."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(Error, LookupError):
    """An op, kernel, handle or resource does not exist."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(Error, ValueError):
    """A name is taken."""

    code = StatusCode.ALREADY_EXISTS


class PermissionDeniedError(Error, PermissionError):
    """The worker does not allow this."""

    code = StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(Error, MemoryError):
    """Memory or another limited resource ran out."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error, RuntimeError):
    """The call is not possible in the present state, as on a closed context."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(Error, RuntimeError):
    """The work was given up because of something that happened beside it."""

    code = StatusCode.ABORTED


class OutOfRangeError(Error, IndexError):
    """An index or position is past the end."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(Error, NotImplementedError):
    """The request is valid but not supported."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(Error, RuntimeError):
    """Something that should always hold did not."""

    code = StatusCode.INTERNAL


class UnavailableError(Error, ConnectionError):
    """A service cannot be used at the moment."""

    code = StatusCode.UNAVAILABLE


class DataLossError(Error):
    """Data is corrupt or incomplete."""

    code = StatusCode.DATA_LOSS


class UnauthenticatedError(Error, PermissionError):
    """Credentials are missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


_BY_NUMBER = {cls.code.value[0]: cls for cls in Error.__subclasses__()}


class _WorkerError(UnavailableError):
    """An error about one worker, whose address it keeps."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.address)


class WorkerUnreachableError(_WorkerError):
    """The worker at `address` does not answer. Its tensors may still be there."""


class WorkerLostError(_WorkerError):
    """The worker at `address` stopped or restarted, or the lease ran out. Its tensors are gone."""


# These refine a public class with the builtin that Python or NumPy raises for the same mistake.


class InvalidTypeError(InvalidArgumentError, TypeError):
    """A wrong type, dtype or keyword."""


class ValueOverflowError(InvalidArgumentError, OverflowError):
    """A number that its dtype cannot hold."""


class AxisError(InvalidArgumentError, np.exceptions.AxisError):
    """An axis that the tensor does not have."""


class InvalidIndexError(InvalidArgumentError, IndexError):
    """An index of the wrong kind or shape, or one that a kernel found out of range."""


class LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """A matrix that cannot be factorised or inverted."""


class TracedValueError(InvalidTypeError):
    """A value was asked of a tensor that only stands for one."""


class StrictFetchError(InvalidTypeError):
    """NumPy would have downloaded a tensor, in a context with `numpy="strict"`."""


class NoRemoteFormError(InvalidTypeError):
    """An argument asks for something of NumPy's that cannot be done on a worker."""


class GradientMismatchError(InvalidArgumentError, AssertionError):
    """A gradient that differs from its numerical estimate."""


class CopyNeededError(InvalidArgumentError, BufferError):
    """Memory that cannot be shared."""


class FixedShapeError(InvalidArgumentError, AttributeError):
    """A tensor cannot take the shape that was assigned to it."""


class UnknownDeviceError(InvalidArgumentError, NotFoundError):
    """A name that matches no device."""


class UnknownOpError(NotFoundError, AttributeError):
    """A name that `raw_ops` does not have."""


class MissingFileError(NotFoundError, FileNotFoundError):
    """A file or folder that does not exist.

    Its message must contain `NO_SUCH_FILE`, which is how the client recognises one from a worker.
    """


NO_SUCH_FILE = "no such file or folder"


class MissingNameError(NotFoundError, KeyError):
    """A tensor or a signature that a file does not have."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


class MissingExtraError(FailedPreconditionError, ImportError):
    """An optional part of the distribution is not installed."""


_WORKER_KINDS: dict[pb.Error.Kind, type[_WorkerError]] = {
    pb.Error.KIND_WORKER_UNREACHABLE: WorkerUnreachableError,
    pb.Error.KIND_WORKER_LOST: WorkerLostError,
}


# A check that runs on the worker starts its message with this and a class's name.
CHECK_PREFIX = "teletensor check "
_CHECK = re.compile(rf"{CHECK_PREFIX}(?P<cls>\w+): (?P<text>.*?)(?: : Tensor had.*)?$", re.S)
_CHECK_CLASSES = {cls.__name__: cls for cls in InvalidArgumentError.__subclasses__()}
# The finer classes for an invalid argument, by what TensorFlow's kernels say.
_KERNEL_MESSAGES = {
    LinAlgError: re.compile("not invertible|decomposition was not successful"),
    InvalidIndexError: re.compile(r"is not in \[|does not index into|slice index .* out of bounds"),
}


def error_class(number: int) -> type[Error]:
    """Returns the class for a gRPC status number."""
    return _BY_NUMBER.get(number, UnknownError)


def encode_error(error: Exception) -> pb.Error:
    """Makes the message for any exception. One that is not ours is taken for an internal error.

    A `MemoryError`, though, becomes `ResourceExhaustedError`.
    """
    if isinstance(error, MemoryError) and not isinstance(error, Error):
        error = ResourceExhaustedError(str(error) or "out of memory")
    elif not isinstance(error, Error):
        error = InternalError(f"{type(error).__name__}: {error}")
    encoded = pb.Error(code=error.code.value[0], message=wire_text(str(error)))
    for kind, cls in _WORKER_KINDS.items():
        if isinstance(error, cls):
            encoded.kind, encoded.address = kind, error.address
    return encoded


def decode_error(error: pb.Error) -> Error:
    """Makes the exception for a message, naming the op, its device and the user's line.

    Each call makes a new one, so that tracebacks do not pile up on it.
    """
    if error.kind in _WORKER_KINDS:
        return _WORKER_KINDS[error.kind](error.message, error.address)
    cls = error_class(error.code)
    if check := _CHECK.match(error.message):  # Its own op and inputs would mean nothing to a user.
        cls = _CHECK_CLASSES.get(check["cls"], cls)
        lines = [check["text"]]
    elif is_native(error.op):
        if cls is NotFoundError and NO_SUCH_FILE in error.message:
            cls = MissingFileError
        lines = [error.message]
    else:
        if cls is InvalidArgumentError:
            found = (each for each, text in _KERNEL_MESSAGES.items() if text.search(error.message))
            cls = next(found, cls)
        lines = [f"{error.op}: {error.message}" if error.op else error.message]
        if error.inputs:
            lines.append(f"  inputs: {', '.join(error.inputs)}")
    if error.device:
        lines.append(f"  on {error.device} ({error.address})")
    if error.site.file:
        lines.append(f"  queued at {error.site.file}:{error.site.line} in {error.site.function}")
    return cls("\n".join(lines))


def wire_text(text: str) -> str:
    """Escapes the lone surrogates in `text`, which file names can hold and protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()
