"""Compiles elementwise ops into one loop of machine code, once NumPy has spent as long on them.

NumPy makes a pass over memory for each op, and a routine makes one for all of them. Both give the
same bits, so nothing but the time shows when one takes over from the other.
"""

import ctypes
import itertools
import logging
import math
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import attrgetter
from typing import NamedTuple

from teletensor_server.engine.host.kernel import Array, Shape
from teletensor_server.engine.host.routine_code import DType, Formula, Stride, write_routine

# Elements times ops. NumPy gets through so many in the time that it takes to compile a routine.
WORTH_COMPILING = 1 << 24
_MAX_KEPT = 512  # Each takes about 20 KB.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)  # A call releases the GIL.
_layout_of = attrgetter("shape", "strides", "dtype")
_in_background = ThreadPoolExecutor(1, "routines").submit  # Ops go on with NumPy meanwhile.
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Routine:
    """A routine that has been compiled, or that may come to be worth compiling."""

    work: float = 0  # What NumPy has done in its place.
    call: Callable[[bytes, bytes], None] | None = None
    owner: object = None  # The machine code lasts as long as this.


class _Loops(NamedTuple):
    """All that a routine's code follows from, besides its formula."""

    dtypes: tuple[DType, ...]
    innermost: tuple[Stride, ...]
    rank: int


@lru_cache(maxsize=_MAX_KEPT)
def _routine(formula: Formula, loops: _Loops) -> _Routine:
    """Returns the one record for a formula and its loops. One with wrong dtypes never compiles."""
    # Nothing else checks that a client's ops declare the dtypes that their inputs have.
    results = (formula.dtypes[number] for number in formula.results)
    return _Routine(0 if loops.dtypes == (*formula.inputs, *results) else -math.inf)


def run(formula: Formula, arrays: Sequence[Array], shape: Shape) -> bool:
    """Computes the results, unless it has no routine for them yet. Returns whether it did.

    `arrays` are the inputs, which can be broadcast to `shape`, and then the results. They are
    ndarrays, and never scalars.
    """
    loops, axes = _loops(shape, *map(_layout_of, arrays))
    routine = _routine(formula, loops)
    if routine.call is None:
        routine.work += math.prod(shape) * len(formula.ops)
        if routine.work >= WORTH_COMPILING:
            routine.work = -math.inf  # It is tried only once.
            _in_background(_compile, routine, formula, loops)
        if routine.call is None:
            return False
    routine.call(struct.pack(f"{len(arrays)}P", *map(id, arrays)), axes)
    return True


def _compile(routine: _Routine, formula: Formula, loops: _Loops) -> None:
    try:
        code = write_routine(formula, loops.innermost, loops.rank)
        routine.owner, routine.call = _compiler().compile(code)
    except Exception:
        _log.exception("a routine could not be compiled")


@lru_cache(maxsize=1024)
def _loops(shape: Shape, *arrays: tuple[Shape, Shape, DType]) -> tuple[_Loops, bytes]:
    """Returns the fewest loops that cover `shape`, and their lengths and strides, packed."""
    axes: list[list[int]] = []  # Each has its length, and then each array's stride.
    for axis, length in enumerate(shape, -len(shape)):
        if length == 1:
            continue
        strides = [
            steps[axis] if len(dims) >= -axis and dims[axis] > 1 else 0 for dims, steps, _ in arrays
        ]
        if axes and axes[-1][1:] == [length * each for each in strides]:
            length *= axes.pop()[0]
        axes.append([length, *strides])
    axes = axes or [[1] + [0] * len(arrays)]
    innermost = tuple(
        _kind_of_stride(stride, dtype)
        for stride, (_, _, dtype) in zip(axes[-1][1:], arrays, strict=True)
    )
    words = [word for axis in axes for word in axis]
    dtypes = tuple(dtype for _, _, dtype in arrays)
    return _Loops(dtypes, innermost, len(axes)), struct.pack(f"{len(words)}q", *words)


def _kind_of_stride(stride: int, dtype: DType) -> Stride:
    if stride == dtype.itemsize:
        return Stride.NEXT
    return Stride.APART if stride else Stride.NONE


class _Compiler:
    """Compiles routines for this machine's CPU. One thread may use it at a time."""

    def __init__(self) -> None:
        from llvmlite import binding as llvm  # It takes memory that many workers never need.

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        self._llvm, self._names = llvm, map("routine{}".format, itertools.count())
        self._machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, 1)
        self._linker = llvm.create_lljit_compiler(self._machine)

    def compile(self, code: str) -> tuple[object, Callable[[bytes, bytes], None]]:
        """Returns what keeps the machine code in memory, and the function."""
        with self._llvm.parse_assembly(code) as module:
            module.verify()  # LLVM may abort on bad code.
            image = self._machine.emit_object(module)
        builder = self._llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        library = builder.export_symbol("routine").link(self._linker, next(self._names))
        return library, _SIGNATURE(library["routine"])


_compiler = cache(_Compiler)
