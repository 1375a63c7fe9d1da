"""Routines against NumPy, bit for bit: for every op and dtype, and for arrays of any strides."""

import itertools
import operator

import numpy as np
import pytest

from teletensor_server.engine.host import routines
from teletensor_server.engine.host.routine_code import Formula, can_write

DTYPES = list(map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]))
UFUNCS = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Square": np.square,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "IsNan": np.isnan,
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Rint": np.rint,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Invert": np.invert,
}
F8 = np.dtype("f8")


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(routines, "WORTH_COMPILING", 0)
    monkeypatch.setattr(routines, "_in_background", operator.call)
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        odd = [np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, info.tiny]
        return np.array([0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 0.1, -7, 1 / 3, *odd], dtype)
    if dtype.kind == "b":
        return np.array([False, True, True, False, True])
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, 100, info.max, info.max - 1, info.min, info.min + 7, 77], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_op_gives_numpys_bits(dtype):
    a, b = (each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype)))
    mask = np.arange(len(a)) % 3 == 0
    cases = [("SelectV2", (2, 0, 1), np.where(mask, a, b))]
    cases += [("Cast", (0,), a.astype(to)) for to in DTYPES if can_write("Cast", dtype, to)]
    for op, ufunc in UFUNCS.items():
        if can_write(op, dtype, dtype):
            cases.append((op, (0, 1)[: ufunc.nin], ufunc(*(a, b)[: ufunc.nin])))
    ops = tuple((op, right.dtype, operands) for op, operands, right in cases)
    results = [np.empty_like(right) for _, _, right in cases]
    formula = Formula((dtype, dtype, mask.dtype), ops, tuple(range(-1, -1 - len(ops), -1)))
    assert routines.run(formula, [a, b, mask, *results], a.shape)
    for got, (op, _, right) in zip(results, cases, strict=True):
        assert got.tobytes() == right.tobytes(), (op, right.dtype)


def test_ops_are_neither_contracted_nor_folded():
    a, b, c = np.random.default_rng(0).normal(size=(3, 99))
    c[::7] = np.nan
    ops = ("Mul", F8, (0, 1)), ("Neg", F8, (2,)), ("AddV2", F8, (-1, -2)), ("Abs", F8, (2,))
    ops += ("Mul", F8, (-4, -4)), ("Sub", F8, (0, -2))
    results = np.empty((3, 99))
    assert routines.run(Formula((F8,) * 3, ops, (-3, -5, -6)), [a, b, c, *results], a.shape)
    assert results.tobytes() == np.stack([a * b + -c, abs(c) * abs(c), a - -c]).tobytes()


def test_arrays_may_be_strided_broadcast_and_written_over():
    shape, rng = (3, 1, 4, 19), np.random.default_rng(0)
    formula = Formula((F8, F8), (("Sub", F8, (0, 1)), ("Mul", F8, (-1, 0))), (-2,))
    keys = [np.s_[:3, :1, :4, :19], np.s_[::-2, 1:2, 2:6, ::2], np.s_[3:, 1:2, ::2, 19:0:-1]]
    others = [(), (19,), (4, 1), (3, 1, 1, 1), shape]
    for key, other in itertools.product(keys, others):
        base, operand = rng.random((6, 2, 8, 38)), np.asarray(rng.random(other))
        expected = base.copy()
        expected[key] *= expected[key] - operand
        assert routines.run(formula, [base[key], operand, base[key]], shape)
        np.testing.assert_array_equal(base, expected)


def test_it_compiles_only_once_numpy_has_done_as_much_work(monkeypatch):
    monkeypatch.setattr(routines, "WORTH_COMPILING", 250)
    formula, x = Formula((F8,), (("Sqrt", F8, (0,)),), (-1,)), np.full(100, 16.0)
    assert [routines.run(formula, [x, x], x.shape) for _ in range(4)] == [False, False, True, True]
    assert set(x) == {2}


def test_an_array_of_another_dtype_than_was_declared_is_left_to_numpy():
    formula, narrow = Formula((F8,), (("Neg", F8, (0,)),), (-1,)), np.zeros(64, "f4")
    assert not routines.run(formula, [np.ones(64), narrow], (64,))
    assert not narrow.any()
