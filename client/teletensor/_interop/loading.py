"""`tt.load`: reads a file's tensors, or assigns them to a nest of variables."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from teletensor._array.rules.shapes import incompatible
from teletensor._array.variable import Variable
from teletensor._autodiff.optimizer_state import State, state_dtype
from teletensor._core.callers import warn
from teletensor._core.device import Device
from teletensor._core.scope import current_scope, scoped
from teletensor._core.tensor import Tensor
from teletensor._formats.arrays import UNNAMED, Entry, Unreadable
from teletensor._formats.options import Options
from teletensor._interop.names import named_leaves
from teletensor._interop.optimizer_states import StoredState
from teletensor._interop.paths import PathLike, check_immediate, path_text
from teletensor._interop.readers import CheckpointReader, Destination
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import AbortedError, InvalidArgumentError, InvalidTypeError

# What tf.train.Checkpoint puts after a variable's path, and what it adds of its own.
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_BOOKKEEPING = {"_CHECKPOINTABLE_OBJECT_GRAPH", f"save_counter{_VALUE}"}
_ATTEMPTS = 20  # To read a file that saves keep replacing.


def load(
    path: PathLike,
    device: Destination = None,
    remote: bool = False,
    into: Any = None,
    *,
    names: str | Iterable[str] | None = None,
    dtype: Any = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    header: bool | None = None,
) -> Any:
    """Reads a file's tensors, or a table's columns, as a dict by name. It never unpickles.

    A `.npy` file and a Zarr array give their one tensor. A tensor of a dtype that TensorFlow lacks
    is left out with a warning, and raises if asked for. Dates are `int64` nanoseconds.

    Args:
        path: A TensorFlow checkpoint, a Hugging Face folder, or a file of safetensors, NumPy, Zarr,
            HDF5, NetCDF-4, Parquet or CSV.
        device: Where the tensors go: a device, a mesh or a layout, or a function that takes a
            tensor's name and shape and gives one. With `remote`, each worker reads its own part.
        remote: Whether the path is the worker's. Then no tensor passes through this process.
        into: A nest of variables, named as `save` names them, to assign to and return. If any is
            missing or differs in shape or dtype, the error names each, and none is assigned.
        names: The tensors or columns to read. The others take no time and no memory.
        dtype: What to convert all numbers to while they are read, or a dict of dtypes by name.
        delimiter: What separates a CSV file's fields. It is a comma, or in a `.tsv` a tab.
        decimal: What starts a number's fraction in a CSV file. It is a point.
        encoding: That of a CSV file. It is UTF-8.
        skip_rows: How many lines come before a CSV file's table.
        header: Whether a CSV file's first row has the names. If not, they are "0", "1" and so on.
    """
    text = path_text("load", path, remote)
    check_immediate("load")
    if names is not None and into is not None:
        raise InvalidArgumentError("load: give names= or into=, as each says what to read")
    options = Options(
        _names_in(names), *_dtypes_in(dtype), delimiter, decimal, encoding, skip_rows, header
    )
    targets, states = named_leaves("load", into)
    variables = [each for each in targets.values() if isinstance(each, Variable)]
    if device is None and current_scope().device is None and variables:
        device = max(variables, key=lambda each: each._handle.known_bytes).device
    opened = partial(CheckpointReader._with_options, text, remote, device, options)
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(AbortedError):  # A save replaced the file meanwhile.
            return _load(opened(), into, targets, states)
    return _load(opened(), into, targets, states)


def _names_in(names: Any) -> list[str] | None:
    """Checks `names=`, and returns each name once."""
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidTypeError(f"load: names= is a list of strings, not {names!r:.60}")
    if not listed:
        raise InvalidArgumentError("load: names= is empty. Leave it out to read every tensor")
    return list(dict.fromkeys(listed))


def _dtypes_in(dtype: Any) -> tuple[dict[str, str], str | None]:
    """Checks `dtype=`, and returns the dtypes that are given by name, and the one for all."""
    if isinstance(dtype, Mapping):
        return {name: as_dtype(each).name for name, each in dtype.items()}, None
    return {}, None if dtype is None else as_dtype(dtype).name


class _Partial(dict[str, Tensor]):
    """The tensors that could be read. Asking for one of the file's others says why it could not."""

    unreadable: dict[str, Unreadable]

    def __missing__(self, name: str) -> NoReturn:
        raise self.unreadable[name].error()


def _load_all(reader: CheckpointReader) -> Any:
    """Reads every tensor that can be read, for a `load` with no `into`."""
    names = reader._options.names
    unreadable = reader._unreadable if names is None else {}
    if unreadable and not reader._entries:
        raise next(iter(unreadable.values())).error()
    if names is None:
        names = [name for name, each in reader._entries.items() if each.dtype._kind != "opaque"]
    tensors = dict(zip(names, reader._read(names), strict=True))
    if reader._is_single:
        return tensors[UNNAMED]
    if not unreadable:
        return tensors
    first, *others = unreadable.values()
    more = f", as are {len(others)} more; `teletensor inspect` lists them" if others else ""
    warn(f"{first.message}. It is left out{more}", UserWarning)
    readable = _Partial(tensors)
    readable.unreadable = unreadable
    return readable


def _load(
    reader: CheckpointReader, into: Any, targets: dict[str, Any], states: dict[str, State]
) -> Any:
    """Makes one attempt at a load. It reads all that it needs before it assigns anything."""
    for name in reader._options.names or ():
        reader._check_name(name)
    for name in reader._options.dtypes if reader._options.names is None else ():
        reader._check_name(name)
    if into is None:
        return _load_all(reader)
    converted = {x: y._replace(dtype=reader._dtype_to_give(x)) for x, y in reader._entries.items()}
    listed = reader._listed | converted
    if reader._is_single and len(targets) == 1:
        targets = dict(zip(listed, targets.values(), strict=True))
    stored = [StoredState(reader, start, state) for start, state in states.items()]
    in_file = _names_in_file(reader, stored, targets)
    entries = {name: listed[each] for name, each in in_file.items()}
    pairs, additions = _match(reader._path, entries, targets, states)
    wanted = [in_file[name] for name in (*pairs, *additions)]
    wanted += [name for each in stored for name in each.masters]
    homes = _sharded_homes(reader, {in_file[name]: each for name, each in pairs.items()}, wanted)
    tensors = dict(zip(wanted, reader._read(wanted, homes), strict=True))
    with scoped(handler=None, device=None):
        for name, variable in pairs.items():
            variable.assign(tensors[in_file[name]].to_device(variable.device))
        for name, (state, key) in additions.items():
            value = tensors[in_file[name]]
            state[key] = Variable(value, value.device, False, dtype=state_dtype(value.dtype))
        for each in stored:
            each.restore(tensors)
    return into


def _sharded_homes(
    reader: CheckpointReader, variables: dict[str, Variable], wanted: list[str]
) -> dict[str, Device]:
    """Says how to read the tensors that are for sharded variables: as those lie.

    An optimizer's new state has no variable yet, and goes as one of its shape does.
    """
    homes = {name: x._handle.home for name, x in variables.items() if x.device._divides_work}
    by_shape = {variables[name].shape: home for name, home in homes.items()}
    shapes = {name: reader._entries[name].shape for name in wanted if name not in variables}
    return homes | {name: by_shape[shape] for name, shape in shapes.items() if shape in by_shape}


def _names_in_file(
    reader: CheckpointReader, stored: list[StoredState], targets: dict[str, Any]
) -> dict[str, str]:
    """Returns each tensor's name in the file, keyed by the name that `into` has for it."""
    renamed = {old: new for each in stored for old, new in each.renamed.items()}
    beside = {name for each in stored for name in each.beside} - targets.keys()
    return {renamed.get(name, name): name for name in reader._listed if name not in beside}


def _match(
    path: str,
    entries: dict[str, Entry | Unreadable],
    targets: dict[str, Any],
    states: dict[str, State],
) -> tuple[dict[str, Variable], dict[str, tuple[State, str]]]:
    """Matches a file's tensors with `into`, and raises one error that lists every misfit.

    Returns the variables to assign to, and the optimizers' slots to make, both keyed by their names
    in `entries`.
    """
    pairs, problems = {}, []
    slots = {start + key for start, state in states.items() for key in state}
    for name, target in targets.items():
        stored = name if name in entries else name + _VALUE
        if stored not in entries:
            problems.append(f"{name}: not in the file")
            continue
        pairs[stored], entry = target, entries[stored]
        if isinstance(entry, Unreadable):
            problems.append(f"{name}: {entry.message}")
            continue
        dtype, shape = entry
        if not isinstance(target, Variable):
            kind = "tensor" if isinstance(target, Tensor) else type(target).__name__
            problems.append(f"{name}: this {kind} cannot be assigned to; use a tt.Variable")
            continue
        widened = name in slots and state_dtype(dtype) is target.dtype
        if not (dtype is target.dtype or widened) or incompatible(shape, target._handle.shape):
            problems.append(
                f"{name}: the file has {dtype} {shape}, and the variable {target.dtype} "
                f"{target._handle.shape}"
            )
    rest = [name for name in entries if name not in pairs and name not in _BOOKKEEPING]
    additions = {
        name: (state, name.removeprefix(start))
        for start, state in states.items()
        for name in rest
        if name.startswith(start) and re.fullmatch(state.pattern, name.removeprefix(start))
        if isinstance(entries[name], Entry)
    }
    unused = [name for name in rest if name not in additions]
    starts = tuple(filter(None, states))
    problems += (
        f"{name}: no state of this optimizer" for name in unused if name.startswith(starts)
    )
    unused = [name for name in unused if not name.startswith(starts)]
    if problems or not (pairs or additions):
        problems += (f"{name}: in the file, and not in `into`" for name in unused)
        raise InvalidArgumentError(
            "\n  ".join([f"{path} does not fit `into`, so nothing was assigned:", *problems])
        )
    for start, state in states.items():
        if state.pattern and not any(name.startswith(start) for name in (*pairs, *additions)):
            warn(f"{path} has no state for {start!r}, so that optimizer starts afresh", UserWarning)
    if unused:
        warn(f"{path} also has tensors that are not in `into`: {', '.join(unused)}", UserWarning)
    return pairs, additions
