"""Checks what a resource or a dataset holds, which some kernels take on trust.

A handle cannot be passed to a callback. So these are checked where the worker has it: as an input
of an eager op, or as an argument of a function.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError
from teletensor_server.engine import private
from teletensor_server.engine.private import EagerTensor, Runtime

# It takes the op's attrs, and those of its inputs that are resources or variants.
HandleCheck = Callable[[Runtime, Mapping[str, Any], Sequence[EagerTensor]], None]

OPAQUE = dtypes.resource._code, dtypes.variant._code
_DECLARED_DTYPE = re.compile(r'type="tensorflow::Var", dtype and shapes : "\[ DType enum: (\d+),')
_MAX_ACCUMULATORS = 4096
_accumulators: OrderedDict[str, int] = OrderedDict()  # The dtypes of the latest, by their handles.


def _variables_match(_: Runtime, attrs: Mapping[str, Any], handles: Sequence[EagerTensor]) -> None:
    """Requires each variable to have the update's dtype.

    Only a handle's summary tells the dtype without reading the variable, which may copy it.
    """
    for handle in handles:
        if (code := getattr(handle, "teletensor_dtype", None)) is None:  # Kept for the next step.
            found = _DECLARED_DTYPE.search(private.opaque_summary(handle))
            code = handle.teletensor_dtype = int(found[1]) if found else 0
        if code and code != attrs["T"]:
            held, given = dtypes.from_code(code), dtypes.from_code(attrs["T"])
            raise InvalidArgumentError(f"the variable is {held}, but the update is {given}")


def note_made(op: str, flat_attrs: Sequence[Any], handle: EagerTensor) -> None:
    """Records the dtype of a new accumulator, since neither its handle nor any op tells it."""
    if op == "ResourceConditionalAccumulator":
        if len(_accumulators) >= _MAX_ACCUMULATORS:
            _accumulators.popitem(last=False)
        _accumulators[private.opaque_summary(handle)] = flat_attrs[flat_attrs.index("dtype") + 1]


def _accumulator_matches(
    _: Runtime, attrs: Mapping[str, Any], handles: Sequence[EagerTensor]
) -> None:
    code = _accumulators.get(private.opaque_summary(handles[0]), attrs["dtype"])
    if code != attrs["dtype"]:
        held, given = dtypes.from_code(code), dtypes.from_code(attrs["dtype"])
        raise InvalidArgumentError(f"the accumulator is {held}, but the gradient is {given}")


def _check_elements(
    runtime: Runtime, dataset: EagerTensor, types: Sequence[int], shape: list[int] | None = None
) -> None:
    """Raises unless a dataset's elements have these dtypes, and `shape` if that is given.

    Starting an iterator makes the comparison. It is started on a dataset that takes no elements, or
    a shuffle would move to its next order.
    """
    attrs = ("output_types", list(types), "output_shapes", [shape] * len(types))
    none = private.make_tensor(np.int64(0), dataset.device)
    (empty,) = runtime.execute(dataset.device, "TakeDataset", [dataset, none], attrs, 1)
    (iterator,) = runtime.execute(dataset.device, "AnonymousIteratorV3", [], attrs, 1)
    runtime.execute(dataset.device, "MakeIterator", [empty, iterator], (), 0)


def _holds_strings(runtime: Runtime, _: Mapping[str, Any], handles: Sequence[EagerTensor]) -> None:
    _check_elements(runtime, handles[0], [dtypes.string._code])


def _holds_output_types(
    runtime: Runtime, attrs: Mapping[str, Any], handles: Sequence[EagerTensor]
) -> None:
    _check_elements(runtime, handles[0], attrs["output_types"])


def _table_types(runtime: Runtime, table: EagerTensor) -> list[int]:
    """Returns the dtypes of a table's keys and values.

    No table has bool keys, and the error for looking one up names what it has.
    """
    key = private.make_tensor(np.bool_(False), table.device)
    attrs = ("Tin", dtypes.bool._code, "Tout", dtypes.bool._code)
    try:
        runtime.execute(table.device, "LookupTableFindV2", [table, key, key], attrs, 1)
    except Exception as error:
        status = private.status_of(error)
        message = status.message if status else ""
        if not (found := re.search(r"expected: resource, (\w+), (\w+)->", message)):
            raise
        return [tf.as_dtype(name).as_datatype_enum for name in found.groups()]
    return [dtypes.bool._code] * 2


def _holds_table_entries(
    runtime: Runtime, _: Mapping[str, Any], handles: Sequence[EagerTensor]
) -> None:
    table, dataset = handles
    _check_elements(runtime, dataset, _table_types(runtime, table), [])


def _table_matches(
    runtime: Runtime, attrs: Mapping[str, Any], handles: Sequence[EagerTensor]
) -> None:
    held, given = _table_types(runtime, handles[0]), [attrs["Tkeys"], attrs["Tvalues"]]
    if held != given:
        names = map(dtypes.from_code, held + given)
        raise InvalidArgumentError("the table maps {} to {}, not {} to {}".format(*names))


def _ragged_values_match(
    _: Runtime, attrs: Mapping[str, Any], handles: Sequence[EagerTensor]
) -> None:
    summary, given = private.opaque_summary(handles[0]), tf.as_dtype(attrs["Tvalues"])
    for name in set(re.findall(r"RaggedTensorVariant\(dtype=(\w+)", summary)):
        if (held := tf.as_dtype(name)) != given:
            raise InvalidArgumentError(f"the values are {held.name}, but Tvalues is {given.name}")


def _always_refuse(*_: Any) -> None:
    raise UnimplementedError(
        "it runs only inside TensorFlow's own distributed datasets, as nothing can tell whether "
        "its iterator has been initialized: read the dataset with IteratorGetNext"
    )


_ROWS: list[tuple[str, HandleCheck]] = [
    ("Resource(Sparse)?Apply.*|ResourceScatterNd.*|ResourceStridedSliceAssign", _variables_match),
    ("ResourceAccumulator(Apply|Take)Gradient", _accumulator_matches),
    (".*ParseExampleDataset.*", _holds_strings),
    ("RebatchDatasetV2", _holds_output_types),
    ("InitializeTableFromDataset", _holds_table_entries),
    ("RaggedTensorToVariantGradient", _ragged_values_match),
    ("LookupTableExportV2", _table_matches),
    ("MultiDeviceIteratorGetNextFromShard", _always_refuse),
]


@cache
def check_for(op: str) -> HandleCheck | None:
    """Returns the check of an op's handles, if it has one."""
    return next((check for ops, check in _ROWS if re.fullmatch(ops, op)), None)
