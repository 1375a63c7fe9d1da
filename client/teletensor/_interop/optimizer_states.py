"""What a file holds of an optimizer beside its `.state`: names, and 16-bit variables' masters.

For a state whose keys start with `opt/`, they are `opt.names` and `opt.master/N`. That keeps them
outside `opt/`, where release 0.1.0 refuses any tensor that it does not know.
"""

import json
import re
from typing import Any

import numpy as np

from teletensor._array.variable import Variable
from teletensor._autodiff.optimizer_state import Label, State, renumbered
from teletensor._core.tensor import Tensor
from teletensor._interop.readers import CheckpointReader
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError


def _name_beside(start: str, what: str) -> str:
    """Names a tensor that is stored beside a state: `opt.names`, for `opt/` and `names`."""
    return f"{start.removesuffix('/')}.{what}"


def tensors_beside(start: str, state: State) -> dict[str, Any]:
    """Returns the masters and names to save with a state whose keys start with `start`."""
    tensors: dict[str, Any] = {
        _name_beside(start, f"master/{number}"): each for number, each in state._masters.items()
    }
    labels = state._labels
    if (state or tensors) and len(labels) > 1 and any(label.name for label in labels):
        # As bytes, since safetensors has no strings.
        tensors[_name_beside(start, "names")] = np.frombuffer(json.dumps(labels).encode(), np.uint8)
    return tensors


class StoredState:
    """One optimizer's part of a file, lined up with the state that is to take it.

    Attributes:
        renamed: The name that `into` has for each of the file's slots, by its name in the file.
        masters: The number in `state` of each of the file's masters, by its name in the file.
        beside: The names of the tensors that `tensors_beside` wrote.
    """

    def __init__(self, reader: CheckpointReader, start: str, state: State) -> None:
        self._state = state
        names = _name_beside(start, "names")
        stored = _read_labels(reader, names) if names in reader._entries else []
        order = state._order_of(stored)
        self._labels = [stored[each] for each in order]
        numbers = {old: new for new, old in enumerate(order)}
        self.renamed = {
            name: start + renumbered(key, numbers)
            for name in reader._entries
            if name.startswith(start) and re.fullmatch(state.pattern, key := name[len(start) :])
        }
        master = re.compile(re.escape(_name_beside(start, "master/")) + r"(\d+)")
        self.masters: dict[str, int] = {}
        for name, entry in reader._entries.items():
            if (match := master.fullmatch(name)) and entry.dtype is dtypes.float32:
                number = int(match[1])
                self.masters[name] = numbers.get(number, number)
        self.beside = {names, *self.masters}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Gives the state its labels and masters. `tensors` is by the names in the file."""
        state = self._state
        state._expected = self._labels[len(state._seen) :]
        loaded = {number: tensors[name] for name, number in self.masters.items()}
        # Those in use are assigned to, as a traced function may hold them.
        masters = {n: each for n, each in state._masters.items() if n < len(state._seen)}
        for number, master in masters.items():
            value = loaded.pop(number, None)
            if value is not None and value.shape == master.shape:
                master.assign(value.to_device(master.device))
            else:
                master.assign(0.0)  # The next step starts from the variable's own value.
        for number, value in loaded.items():
            masters[number] = Variable(value, value.device, trainable=False)
        state._masters = masters


def _read_labels(reader: CheckpointReader, name: str) -> list[Label]:
    text = reader.get_tensor(name).numpy().tobytes()
    try:
        return [Label(int(call), str(each)) for call, each in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise InvalidArgumentError(
            f"{reader._path}: {name!r} does not hold the names of an optimizer's variables"
        ) from None
