"""Teletensor runs tensor operations on other machines.

Open a context with `connect` or `local`, make tensors with `asarray`, and compute with them as
with NumPy: this module is an Array API namespace. Nothing waits until the program needs a value.
"""

from math import e as e, inf as inf, nan as nan, pi as pi

from teletensor import (
    cluster as cluster,
    collective as collective,
    errors as errors,
    fft as fft,
    keras as keras,
    lib as lib,
    linalg as linalg,
    nn as nn,
    optim as optim,
    random as random,
    raw_ops as raw_ops,
    special as special,
)
from teletensor._array.buffers import *
from teletensor._array.covariance import *
from teletensor._array.creation import *
from teletensor._array.data_types import *
from teletensor._array.dynamic_slices import *
from teletensor._array.elementwise import *
from teletensor._array.grids import *
from teletensor._array.joining import *
from teletensor._array.linalg.contractions import *
from teletensor._array.moving import to_device as to_device
from teletensor._array.prefetch import prefetch as prefetch
from teletensor._array.rearranging import *
from teletensor._array.reductions import *
from teletensor._array.rules.conversion import asarray as asarray
from teletensor._array.sorting import *
from teletensor._array.tensor import methods as _methods, operators as _operators
from teletensor._array.tensor.pickling import _unpickle as _unpickle
from teletensor._array.variable import Variable as Variable
from teletensor._autodiff.checker import check_gradients as check_gradients
from teletensor._autodiff.functional import (
    grad as grad,
    jvp as jvp,
    value_and_grad as value_and_grad,
    vjp as vjp,
)
from teletensor._autodiff.rules import (
    custom_gradient as custom_gradient,
    register_gradient as register_gradient,
    stop_gradient as stop_gradient,
)
from teletensor._autodiff.tape import GradientTape as GradientTape
from teletensor._core.device import Device as Device
from teletensor._core.fetch import fetch as fetch, fetch_async as fetch_async
from teletensor._core.nest import register_nest as register_nest
from teletensor._core.scope import (
    device as device,
    init_scope as init_scope,
    out_of_place as out_of_place,
)
from teletensor._core.tensor import Tensor as Tensor
from teletensor._devices.custom import CustomDevice as CustomDevice, DeviceOp as DeviceOp
from teletensor._devices.logging_device import LoggingDevice as LoggingDevice
from teletensor._devices.packed import pack as pack
from teletensor._devices.parallel import ParallelDevice as ParallelDevice
from teletensor._interop.file_arrays import FileArray as FileArray, open_array as open_array
from teletensor._interop.from_tensorflow import from_tf as from_tf
from teletensor._interop.loading import load as load
from teletensor._interop.models import Model as Model, load_model as load_model
from teletensor._interop.readers import CheckpointReader as CheckpointReader
from teletensor._interop.saving import save as save
from teletensor._launch.connect import connect as connect
from teletensor._launch.local import local as local
from teletensor._numpy import methods as _numpy_methods
from teletensor._numpy.applying import *
from teletensor._numpy.assembling import *
from teletensor._numpy.binning import *
from teletensor._numpy.calculus import *
from teletensor._numpy.diagonals import *
from teletensor._numpy.making import *
from teletensor._numpy.nans import *
from teletensor._numpy.numbers import *
from teletensor._numpy.polynomials import *
from teletensor._numpy.products import *
from teletensor._numpy.quantiles import *
from teletensor._numpy.questions import *
from teletensor._numpy.reducing import *
from teletensor._numpy.selecting import *
from teletensor._numpy.sets import *
from teletensor._numpy.shaping import *
from teletensor._numpy.types import *
from teletensor._numpy.ufuncs import *
from teletensor._remote.cluster.context import Context as Context
from teletensor._remote.profiling.profile import Profile as Profile, profile as profile
from teletensor._remote.tensors.executor import Executor as Executor
from teletensor._sharding import mesh as _mesh
from teletensor._sharding.mesh import Layout as Layout, Mesh as Mesh, is_sharded as is_sharded
from teletensor._sharing.queues import Queue as Queue
from teletensor._tracing.control import cond as cond, while_loop as while_loop
from teletensor._tracing.function import function as function
from teletensor._tracing.graph import Graph as Graph
from teletensor._tracing.loops import fori_loop as fori_loop, scan as scan
from teletensor._transforms.jacobians import jacobian as jacobian
from teletensor._transforms.mapping import vmap as vmap
from teletensor._transforms.remat import remat as remat
from teletensor._wire.credentials import TLS as TLS
from teletensor._wire.dtypes import (
    DType as DType,
    bfloat16 as bfloat16,
    bool as bool,
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    resource as resource,
    string as string,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
    variant as variant,
)
from teletensor._wire.protocol import RELEASE as _RELEASE

__version__ = _RELEASE
__array_api_version__ = _methods.API_VERSIONS[-1]
newaxis = None

_operators.install()
_methods.install()
_numpy_methods.install()
_mesh.install()
