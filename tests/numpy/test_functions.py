"""Each case of the table, against NumPy in value and dtype, with nothing downloaded."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor._numpy.adapting import ours_for
from tests.numpy import function_table
from tests.numpy.cases import CASES, DIFFERENT, FIXED, KINDS, OWN_CASES, WRITTEN_OUT

pytestmark = pytest.mark.usefixtures("strict")


def evaluate(case, kind, convert, namespace=np):
    arrays = KINDS[kind] | FIXED | {"out": np.zeros(7)}
    scope = {name: convert(arrays[name]) for name in re.findall(r"\w+", case) if name in arrays}
    statement, _, expression = case.rpartition(" then ")
    with warnings.catch_warnings(action="ignore"):
        exec(statement, scope := scope | {"np": namespace})
        return flat(eval(expression, scope))


def flat(result):
    return [y for x in result for y in flat(x)] if isinstance(result, list | tuple) else [result]


@pytest.fixture
def downloads(monkeypatch):
    """The number of elements in each fetch."""
    sizes, fetch = [], tt.Tensor.numpy

    def counting(self, **options):
        sizes.append((value := fetch(self, **options)).size)
        return value

    monkeypatch.setattr(tt.Tensor, "numpy", counting)
    return sizes


def compare(found, expected, kind):
    assert len(found) == len(expected)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (number, ours.dtype, ours.shape) == (number, theirs.dtype, theirs.shape)
        if theirs.dtype.kind not in "fc":
            np.testing.assert_array_equal(ours, theirs, f"result {number}")
            continue
        narrowest = min(
            np.finfo(x).precision for x in (theirs.dtype, kind if "float" in kind else float)
        )
        tolerance = {3: 2e-2, 6: 2e-4, 15: 1e-9}[narrowest]
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {number}")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:60])
def test_as_numpy(case, downloads):
    compared, problems = 0, []
    for kind in KINDS if re.search(r"\b[vwumnsc]\b", case) else ["float64"]:
        if any(call in case and kind == its for call, its in DIFFERENT.items()):
            continue
        try:
            expected = evaluate(case, kind, np.copy)
        except Exception:
            continue  # NumPy has no answer for this kind.
        compared += 1
        try:
            found = evaluate(case, kind, tt.asarray)
            assert max(downloads, default=0) <= 2  # A number may decide a shape or a dtype.
            assert not any(isinstance(each, np.ndarray | np.generic) for each in found)
            compare([tt.fetch(x) if isinstance(x, tt.Tensor) else x for x in found], expected, kind)
        except Exception as error:
            problems.append(f"{kind}: {type(error).__name__} {' '.join(str(error).split())[:400]}")
        downloads.clear()
    assert not problems, "\n".join(problems)
    assert compared or re.match(r"np\.\w+(\(odd|\.at)", case)


def test_every_remote_function_has_a_case_and_is_in_the_docs():
    text, page = (
        "\n".join(CASES),
        (Path(__file__).parents[2] / "docs/numpy-functions.md").read_text(),
    )
    for functions in function_table.groups().values():
        remote = [name for name, each in functions.items() if ours_for(each)]
        assert [name for name in remote if f".{name}(" not in text or f"`{name}`" not in page] == []
    if f"NumPy {np.__version__} " in page:
        assert page == function_table.page(), "run make generate"


# In these, `tt` has the standard's arguments or results.
NOT_FOR_TT = r"like=|source=|axis1=|reps=|linspace\(u|linalg\.eig\("


@pytest.mark.parametrize(
    "case",
    [*OWN_CASES, *(x for x in WRITTEN_OUT if not re.search(NOT_FOR_TT, x))],
    ids=lambda case: case[:60],
)
def test_teletensor_can_stand_for_numpy(case):
    try:
        expected = evaluate(case, "float64", np.copy)
    except TypeError:  # It is for integers.
        expected, found = (evaluate(case, "int64", *each) for each in ([np.copy], [tt.asarray, tt]))
    else:
        found = evaluate(case, "float64", tt.asarray, tt)
    compare([tt.fetch(x) if isinstance(x, tt.Tensor) else x for x in found], expected, "float64")
