"""Keras's devices, meshes and layouts, as Teletensor's.

Keras numbers the devices of each type from 0. Here that count runs over all workers, in order.
"""

from contextlib import AbstractContextManager
from typing import Any

import teletensor as tt
from keras_teletensor.src.tensors import convert_to_tensor


def _type_of(device: tt.Device) -> str:
    return str(device).split(":")[-2].lower()


def _devices(device_type: str | None) -> list[tt.Device]:
    """Returns the devices of a type, which by default is that of the default device."""
    info = tt.__array_namespace_info__()
    wanted = (device_type or _type_of(info.default_device())).lower()
    return [each for each in info.devices() if _type_of(each) == wanted]


def list_devices(device_type: str | None = None) -> list[str]:
    return [f"{_type_of(each)}:{number}" for number, each in enumerate(_devices(device_type))]


def get_device_count(device_type: str | None = None) -> int:
    return len(_devices(device_type))


def _to_backend_device(name: Any) -> tt.Device | str:
    """Reads a name such as `gpu:1`. Teletensor's own devices and names stay as they are."""
    if isinstance(name, tt.Device):
        return name
    if not isinstance(name, str):
        raise ValueError(f"Invalid value for argument `device_name`: {name!r} is not a string")
    device_type, _, number = name.lstrip("/").removeprefix("device:").partition(":")
    if device_type.lower() not in ("cpu", "gpu"):
        return name
    devices, number = _devices(device_type), number or "0"
    if not number.isdecimal() or int(number) >= len(devices):
        known = list_devices("cpu") + list_devices("gpu")
        raise ValueError(f"there is no device {name!r}; the workers have {known}")
    return devices[int(number)]


def device_scope(device_name: Any) -> AbstractContextManager[None]:
    return tt.device(_to_backend_device(device_name))


def _to_backend_mesh(device_mesh: Any) -> tt.Mesh:
    devices = [_to_backend_device(str(each)) for each in device_mesh.devices.flat]
    return tt.Mesh(devices, dict(zip(device_mesh.axis_names, device_mesh.shape, strict=True)))


def _to_backend_layout(tensor_layout: Any) -> tt.Layout:
    if tensor_layout.device_mesh is None:
        raise ValueError("a TensorLayout needs a device_mesh before a tensor can be given it")
    mesh: tt.Mesh = tensor_layout.device_mesh.backend_mesh
    return mesh.layout(*tensor_layout.axes)


def backend_layout(layout: Any) -> tt.Layout:
    """Returns a `keras.distribution.TensorLayout` as a `tt.Layout`, which it also takes."""
    return layout if isinstance(layout, tt.Layout) else layout.backend_layout


def distribute_tensor(tensor: Any, layout: Any) -> tt.Tensor:
    return convert_to_tensor(tensor).to_device(backend_layout(layout))


def initialize(*_: Any, **__: Any) -> None:
    """Does nothing, since one program drives all the workers."""


def num_processes() -> int:
    return 1


def process_id() -> int:
    return 0
