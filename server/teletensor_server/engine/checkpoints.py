"""Reads and writes TensorFlow's checkpoints, in folders that the worker has made.

`prefix` is the path that a checkpoint's files start with, and `shown` is what errors call it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf

from teletensor._formats.arrays import Entry
from teletensor._wire import dtypes
from teletensor._wire.errors import PermissionDeniedError, error_class
from teletensor_server.engine import load_errors, private
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.engine.private import EagerTensor


@contextmanager
def _reading(prefix: Path, shown: str) -> Iterator[None]:
    """Turns TensorFlow's errors into ones that say what is wrong with the checkpoint."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise load_errors.of_checkpoint(error, prefix, shown) from None


def _pattern(prefix: Path) -> str:
    """Returns the path to give TensorFlow, with wildcards if the checkpoint is in shards."""
    sharded = any(prefix.parent.glob(f"{prefix.name}-?????-of-?????"))
    return f"{prefix}-?????-of-?????" if sharded else str(prefix)


def list_tensors(prefix: Path, shown: str) -> dict[str, Entry]:
    """Returns the dtype and shape of each tensor in a checkpoint, by name."""
    with _reading(prefix, shown):
        reader = tf.compat.v1.train.NewCheckpointReader(_pattern(prefix))
        shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    return {
        name: Entry(dtypes.as_dtype(types[name]), tuple(shapes[name])) for name in sorted(shapes)
    }


def check_only_data(entries: dict[str, Entry], shown: str) -> None:
    """Raises if any entry is a resource or a variant."""
    for name, entry in entries.items():
        if entry.dtype._kind == "opaque":
            raise PermissionDeniedError(
                f"{shown}: {name!r} is a {entry.dtype}, which is not read: it could forge a handle"
            )


def restore(
    engine: Engine, prefix: Path, shown: str, entries: dict[str, Entry]
) -> list[EagerTensor]:
    """Reads the tensors that `entries` name, in that order."""
    check_only_data(entries, shown)
    inputs = _arguments(engine, _pattern(prefix), list(entries))
    attrs = ("dtypes", [entry.dtype._code for entry in entries.values()])
    with _reading(prefix, shown):
        return list(engine.runtime.execute(engine.host, "RestoreV2", inputs, attrs, len(entries)))


def write(
    engine: Engine, prefix: Path, shown: str, names: Sequence[str], tensors: Sequence[EagerTensor]
) -> None:
    """Writes `tensors` as a checkpoint, under `names`."""
    inputs = [*_arguments(engine, str(prefix), names), *tensors]
    attrs = ("dtypes", list(map(private.dtype_code, tensors)))
    try:
        engine.runtime.execute(engine.host, "SaveV2", inputs, attrs, 0)
    except Exception as error:
        found = explain(error)
        raise error_class(found.code)(
            f"{shown}: {found.message.replace(str(prefix), '')}"
        ) from None


def _arguments(engine: Engine, path: str, names: Sequence[str]) -> list[EagerTensor]:
    """Returns the first inputs of SaveV2 and RestoreV2: the path, the names, and no slices."""
    values = (
        path.encode(errors="surrogateescape"),
        [name.encode() for name in names],
        [b""] * len(names),
    )
    return [private.make_tensor(np.array(each, object), engine.host) for each in values]
