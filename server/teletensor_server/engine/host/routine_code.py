"""Writes several elementwise ops as one loop, in LLVM's assembly language.

Only ops with one right result are here, and LLVM may not reorder or contract them. So a routine
gives the bits that NumPy does one op at a time.
"""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]


class Stride(IntEnum):
    """How an array's elements lie along the innermost loop."""

    NONE = auto()  # It is one element, broadcast.
    NEXT = auto()  # They are side by side.
    APART = auto()  # They have any other stride.


class Formula(NamedTuple):
    """A routine's ops. Its inputs are numbered up from 0, and its ops' results down from -1."""

    inputs: tuple[DType, ...]
    ops: tuple[tuple[str, DType, tuple[int, ...]], ...]  # The name, result dtype and operands.
    results: tuple[int, ...]

    @property
    def dtypes(self) -> list[DType]:
        """The dtypes of its values, in a list that their numbers index."""
        return [*self.inputs, *(dtype for _, dtype, _ in reversed(self.ops))]


def _comparisons(signed: str) -> dict[str, str]:
    names = {"Less": "lt", "LessEqual": "le", "Greater": "gt", "GreaterEqual": "ge"}
    instruction = "fcmp" if signed == "o" else "icmp"
    return {op: f"{instruction} {signed}{test} {{T}} {{0}}, {{1}}" for op, test in names.items()}


def _binary(**instructions: str) -> dict[str, str]:
    return {op: f"{each} {{T}} {{0}}, {{1}}" for op, each in instructions.items()}


def _intrinsics(arguments: str, **names: str) -> dict[str, str]:
    return {op: f"call {{T}} @llvm.{name}({arguments})" for op, name in names.items()}


# {T} is the type of the last operand.
_ONE, _TWO = "{T} {0}", "{T} {0}, {T} {1}"
_ANY = {"SelectV2": "select {B} {0}, {T} {1}, {T} {2}"}
_EQUALITY = _binary(Equal="icmp eq", NotEqual="icmp ne")
_INTEGER = {
    **_ANY,
    **_EQUALITY,
    **_binary(AddV2="add", Sub="sub", Mul="mul"),
    **_binary(BitwiseAnd="and", BitwiseOr="or", BitwiseXor="xor"),
    "Square": "mul {T} {0}, {0}",
    "Invert": "xor {T} {0}, splat ({E} -1)",
}
_INSTRUCTIONS = {
    "b": {
        **_ANY,
        **_EQUALITY,
        **_binary(LogicalAnd="and", LogicalOr="or"),
        "LogicalNot": "xor {T} {0}, splat (i1 1)",
    },
    "i": {
        **_INTEGER,
        **_comparisons("s"),
        **_intrinsics(_TWO, Maximum="smax", Minimum="smin"),
        **_intrinsics(_ONE + ", i1 0", Abs="abs"),
        "Neg": "sub {T} zeroinitializer, {0}",
    },
    "u": {**_INTEGER, **_comparisons("u"), **_intrinsics(_TWO, Maximum="umax", Minimum="umin")},
    "f": {
        **_ANY,
        **_comparisons("o"),
        **_binary(AddV2="fadd", Sub="fsub", Mul="fmul", RealDiv="fdiv"),
        **_binary(Equal="fcmp oeq", NotEqual="fcmp une"),
        **_intrinsics(_ONE, Abs="fabs", Sqrt="sqrt", Floor="floor", Ceil="ceil", Rint="rint"),
        "Square": "fmul {T} {0}, {0}",
        "Reciprocal": "fdiv {T} splat ({E} 1.0), {0}",
        "Neg": "fneg {T} {0}",
        "IsNan": "fcmp uno {T} {0}, {0}",
    },
}
_MAX_LANES, _VECTOR_BYTES = 16, 64


def can_write(op: str, given: DType, result: DType) -> bool:
    """Returns whether `op` can be in a routine. `given` is the dtype of its last operand."""
    if not all(each.kind in "biu" or each.char in "fd" for each in (given, result)):
        return False
    if op == "Cast":  # A float that is out of range has no one right integer.
        return not (given.kind == "f" and result.kind in "iu")
    return op in _INSTRUCTIONS[given.kind]


def _in_memory(dtype: DType) -> str:
    return {"f": "float", "d": "double"}.get(dtype.char, f"i{8 * dtype.itemsize}")


def _in_register(dtype: DType) -> str:
    return "i1" if dtype.kind == "b" else _in_memory(dtype)


def _conversion(given: DType, result: DType) -> str:
    """Returns the template of the instruction that casts `given` to `result`."""
    if result.kind == "b":
        return ("fcmp une" if given.kind == "f" else "icmp ne") + " {T} {0}, zeroinitializer"
    if _in_register(given) == _in_register(result):
        name = "bitcast"
    elif given.kind == "f":
        name = "fpext" if result.itemsize > given.itemsize else "fptrunc"
    elif result.kind == "f":
        name = "sitofp" if given.kind == "i" else "uitofp"
    elif result.itemsize < given.itemsize:
        name = "trunc"
    else:
        name = "sext" if given.kind == "i" else "zext"
    return name + " {T} {0} to {R}"


class _Row(NamedTuple):
    """Where one array's elements are in the innermost loop. The strings name LLVM's values."""

    pointer: str
    stride: str
    how: Stride


class _Writer:
    """Writes a routine's lines. Its arrays are the formula's inputs, and then its results."""

    def __init__(self, formula: Formula, strides: tuple[Stride, ...]) -> None:
        self.lines: list[str] = []
        self._formula, self._strides = formula, strides
        self._dtypes = formula.dtypes

    def add(self, instruction: str) -> str:
        """Appends an instruction, and returns the name of its value."""
        self.lines.append(f"{(name := f'%v{len(self.lines)}')} = {instruction}")
        return name

    def words(self, pointer: str, kind: str, first: int, count: int) -> list[str]:
        """Loads `count` 64-bit words of the type `kind`, from the word `first` at `pointer`."""
        places = (f"getelementptr i64, ptr {pointer}, i64 {first + n}" for n in range(count))
        return [self.add(f"load {kind}, ptr {self.add(place)}") for place in places]

    def counting(self, start: str, stop: str, step: int) -> Iterator[str]:
        """Writes a loop. It yields the counter once, for the caller to write the body."""
        name, write = f"loop{len(self.lines)}", self.lines.append
        write(f"br label %{name}.in\n{name}.in:\nbr label %{name}\n{name}:")
        counter = self.add(f"phi i64 [{start}, %{name}.in], [%{name}.next, %{name}.end]")
        goes_on = self.add(f"icmp slt i64 {counter}, {stop}")
        write(f"br i1 {goes_on}, label %{name}.body, label %{name}.out\n{name}.body:")
        yield counter
        write(f"br label %{name}.end\n{name}.end:\n%{name}.next = add nsw i64 {counter}, {step}")
        write(f"br label %{name}\n{name}.out:")

    def _moved(self, pointer: str, count: str | int, stride: str | int) -> str:
        offset = self.add(f"mul i64 {count}, {stride}")
        return self.add(f"getelementptr i8, ptr {pointer}, i64 {offset}")

    def loops(self, pointers: list[str], axes: list[list[str]]) -> None:
        """Writes a loop for each axis, which has its length and then each array's stride.

        The innermost takes whole vectors, and then the rest one element at a time.
        """
        (length, *strides), *inner = axes
        if inner:
            for index in self.counting("0", length, 1):
                moved = [self._moved(p, index, s) for p, s in zip(pointers, strides, strict=True)]
                self.loops(moved, inner)
            return
        lanes = min(_MAX_LANES, _VECTOR_BYTES // max(each.itemsize for each in self._dtypes))
        whole = self.add(f"and i64 {length}, {-lanes}")
        for start, stop, width in ("0", whole, lanes), (whole, length, 1):
            places = [_Row(*each) for each in zip(pointers, strides, self._strides, strict=True)]
            broadcast = {
                number: self._load(self._dtypes[number], width, "0", *place)
                for number, place in enumerate(places[: len(self._formula.inputs)])
                if place.how is Stride.NONE
            }
            for index in self.counting(start, stop, width):
                self._body(width, index, places, broadcast)

    def _body(self, lanes: int, index: str, places: list[_Row], loaded: dict[int, str]) -> None:
        """Writes one turn of the innermost loop.

        It stores nothing until it has read everything, as a result may go over an input.
        """
        (inputs, ops, results), values = self._formula, dict(loaded)
        for number, (op, result, operands) in enumerate(ops, 1):
            for each in operands:
                if each not in values:
                    values[each] = self._load(inputs[each], lanes, index, *places[each])
            given = self._dtypes[operands[-1]]
            values[-number] = self._apply(op, given, result, lanes, *map(values.get, operands))
        for number, place in zip(results, places[len(inputs) :], strict=True):
            self._store(values[number], self._dtypes[number], lanes, index, *place)

    def _apply(self, op: str, given: DType, result: DType, lanes: int, *operands: Any) -> str:
        text = _conversion(given, result) if op == "Cast" else _INSTRUCTIONS[given.kind][op]
        element = _in_register(given)
        kinds = {"T": element, "R": _in_register(result), "B": "i1"}
        types = {key: f"<{lanes} x {kind}>" for key, kind in kinds.items()}
        value = self.add(text.format(*operands, E=element, **types))
        if given.kind == "f" and op == "Neg":  # Folded into its reader, it would lose a NaN's sign.
            return self.add(f"call {types['T']} @llvm.arithmetic.fence({types['T']} {value})")
        return value

    def _load(
        self, dtype: DType, lanes: int, index: str, row: str, stride: str, how: Stride
    ) -> str:
        element = _in_memory(dtype)
        vector, value = f"<{lanes} x {element}>", "poison"
        if how is Stride.NEXT:
            value = self.add(
                f"load {vector}, ptr {self._moved(row, index, dtype.itemsize)}, align 1"
            )
        else:
            first = self._moved(row, index, stride)
            for lane in range(lanes if how is Stride.APART else 1):
                one = self.add(f"load {element}, ptr {self._moved(first, lane, stride)}, align 1")
                value = self.add(f"insertelement {vector} {value}, {element} {one}, i32 {lane}")
        if how is Stride.NONE:
            value = self.add(
                f"shufflevector {vector} {value}, {vector} poison, <{lanes} x i32> zeroinitializer"
            )
        if dtype.kind == "b":
            return self.add(f"icmp ne {vector} {value}, zeroinitializer")
        return value

    def _store(
        self, value: str, dtype: DType, lanes: int, index: str, row: str, stride: str, how: Stride
    ) -> None:
        element = _in_memory(dtype)
        vector = f"<{lanes} x {element}>"
        if dtype.kind == "b":
            value = self.add(f"zext <{lanes} x i1> {value} to {vector}")
        if how is Stride.NEXT:
            place = self._moved(row, index, dtype.itemsize)
            self.lines.append(f"store {vector} {value}, ptr {place}, align 1")
            return
        first = self._moved(row, index, stride)
        for lane in range(lanes):
            one = self.add(f"extractelement {vector} {value}, i32 {lane}")
            place = self._moved(first, lane, stride)
            self.lines.append(f"store {element} {one}, ptr {place}, align 1")


def write_routine(formula: Formula, strides: tuple[Stride, ...], rank: int) -> str:
    """Returns the assembly of a function `routine`, which takes two lists of 64-bit words.

    The first has the `id` of each ndarray, which is quicker to get than the address of its
    elements. That is the first field after the object's header, in NumPy's C ABI. The second has,
    for each axis, its length and each array's stride in bytes.
    """
    writer, count = _Writer(formula, strides), len(strides)
    arrays, header = writer.words("%arrays", "ptr", 0, count), object.__basicsize__ // 8
    pointers = [writer.words(each, "ptr", header, 1)[0] for each in arrays]
    axes = [writer.words("%axes", "i64", axis * (count + 1), count + 1) for axis in range(rank)]
    writer.loops(pointers, axes)
    return "\n".join(
        ["define void @routine(ptr %arrays, ptr %axes) {", *writer.lines, "ret void }"]
    )
