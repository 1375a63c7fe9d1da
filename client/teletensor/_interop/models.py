"""`tt.load_model`: loads a SavedModel on a worker, and calls its functions."""

from typing import Any, NoReturn

from teletensor._array.variable import Variable, variable_of
from teletensor._core.device import Device
from teletensor._core.handle import Handle, VariableInfo
from teletensor._formats.model_files import find_model, is_model
from teletensor._interop.binding import ModelFunction, spec_of
from teletensor._interop.calls import Passes, RemoteFunction
from teletensor._interop.folders import WorkerFolder
from teletensor._interop.paths import PathLike, own_location, path_text, worker_device
from teletensor._interop.variables import named
from teletensor._remote.cluster.requests import ask, pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidTypeError,
    MissingNameError,
    NotFoundError,
    UnimplementedError,
)


class _Signatures(dict[str, ModelFunction]):
    """A model's signatures, with an error that lists them if one is missing."""

    path = ""

    def __missing__(self, name: str) -> NoReturn:
        raise MissingNameError(f"{self.path} has no signature {name!r}; it has {list(self)}")


def _remote_function(
    device: RemoteDevice, bundle: Handle, number: int, about: Any, variables: list[Handle]
) -> RemoteFunction:
    """Makes the function that a worker has described, and put in `bundle` as item `number`."""
    function = pick(device, bundle, number, dtypes.bool, ())
    outputs = [spec_of(code, dims) for _number, code, dims in about["outputs"]]

    def split(inputs: list[int], extras: list[int]) -> Passes:
        try:
            both, made = ask(device, "Model.Gradient", [function], inputs=inputs, variables=extras)
        except NotFoundError:
            raise UnimplementedError("the worker is too old to take one; upgrade it") from None
        forward, backward = (
            _remote_function(device, made, each["number"], each, variables)
            for each in both["passes"]
        )
        return Passes(forward, backward, both["connected"])

    has_gradient = "inputs" in about  # The two passes themselves have none.
    splitter = split if has_gradient else None
    return RemoteFunction(device, function, about["count"], variables, outputs, splitter)


class Model:
    """A SavedModel on a worker, which `load_model` gives. It is freed with its last reference.

    Calling it runs its `__call__`, or else Keras's `serve`, or else its default signature. The
    other functions of its root object are attributes.

    Attributes:
        signatures: Functions by name, from named tensors to a dict of tensors.
        variables: Its own, so assigning to one changes the model. Each has its `name`.
        device: Where it runs.
    """

    def __init__(self, path: str, device: RemoteDevice, about: Any, bundle: Handle) -> None:
        self._path = path
        self.device: Device = device
        self.variables: list[Variable] = [
            variable_of(
                pick(device, bundle, number, dtypes.resource, ()),
                VariableInfo(*spec_of(code, dims), trainable),
            )
            for number, (code, dims, trainable) in enumerate(about["variables"])
        ]
        if "variable_names" in about:  # The first release's workers give none.
            self.variables = list(map(named, self.variables, about["variable_names"]))
        resources = [each._resource._handle for each in self.variables]

        def function(name: str, described: Any) -> ModelFunction:
            traces = [
                _remote_function(device, bundle, len(resources) + trace["number"], trace, resources)
                for trace in described["traces"]
            ]
            return ModelFunction(f"{path}: {name}", described, traces)

        self.signatures = _Signatures({k: function(k, v) for k, v in about["signatures"].items()})
        self.signatures.path = path
        self._functions = {k: function(k, v) for k, v in about["functions"].items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._default_function(args, kwargs)(*args, **kwargs)

    def _default_function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelFunction:
        """Picks the function that a call of the model itself runs."""
        own = [self._functions[name] for name in ("__call__", "serve") if name in self._functions]
        default = self.signatures.get("serving_default")
        if default is not None:
            # It goes first if the call uses just its names, and the others do not take those.
            by_its_names = not args and kwargs.keys() == set(default._parameters)
            own_take_them = any(kwargs.keys() <= set(each._parameters) for each in own)
            if not own or (by_its_names and not own_take_them):
                return default
        if own:
            return own[0]
        for group in (self.signatures, self._functions):
            if len(group) == 1:
                return next(iter(group.values()))
        raise InvalidTypeError(
            f"{self._path} has no default function: call one of its signatures "
            f"{list(self.signatures)} or functions {list(self._functions)}"
        )

    def __getattr__(self, name: str) -> ModelFunction:
        functions = self.__dict__.get("_functions", {})
        if name not in functions:
            raise AttributeError(f"the model has no function {name!r}; it has {list(functions)}")
        function: ModelFunction = functions[name]
        return function

    def __repr__(self) -> str:
        return (
            f"<Model of {self._path} on {self.device}: signatures {list(self.signatures)}, "
            f"{len(self.variables)} variables>"
        )


def load_model(path: PathLike, device: Device | str | None = None, remote: bool = False) -> Model:
    """Loads a SavedModel on a worker, and waits for that. This process needs no TensorFlow.

    Args:
        path: The model's folder, as `tf.saved_model.save` or Keras's `model.export` wrote it.
        device: Where it is to run.
        remote: Whether the path is the worker's. Otherwise the files are uploaded.
    """
    text, home = path_text("load_model", path, remote), worker_device(device)
    inputs = [] if remote else [_uploaded(text, home)]
    return Model(text, home, *ask(home, "Model.Load", inputs, path=text))


def signatures_of(path: str, remote: bool) -> Any:
    """Describes a SavedModel's signatures without loading it. Returns None if `path` is not one."""
    if not (remote or is_model(own_location(path))):
        return None
    home = worker_device(None)
    inputs = [] if remote else [_uploaded(path, home, graph_only=True)]
    signatures, _ = ask(home, "Model.Describe", inputs, path=path)
    return signatures


def _uploaded(path: str, home: RemoteDevice, *, graph_only: bool = False) -> Handle:
    """Uploads a model's files to a new folder on the worker, and returns the folder's handle."""
    files = find_model(own_location(path), graph_only=graph_only)
    folder = WorkerFolder(home)
    folder.upload(files)
    return folder.handle
