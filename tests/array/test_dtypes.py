"""TensorFlow's kernels cover the dtypes unevenly, so every function meets every dtype here."""

import ml_dtypes
import numpy as np
import pytest

import teletensor as tt
from teletensor._core.nest import leaves
from tests.array.namespace_cases import INPUTS, single_calls

pytestmark = pytest.mark.long

DTYPES = [*"?bhilBHILefdFD", ml_dtypes.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_a_call_is_refused_at_once_or_has_a_kernel(ctx, dtype):
    inputs = {name: tt.asarray(array) for name, array in INPUTS.items()}
    for name in [*"xyvti", "deep"]:
        inputs[name] = tt.asarray((abs(INPUTS[name]) * 3 + 1).astype(dtype))
    inputs["p"] = tt.asarray(np.eye(3)[None].astype(dtype))
    failures = []
    for call in single_calls():
        try:
            results = leaves(eval(call, {"xp": tt, "np": np, **inputs}))
        except (TypeError, OverflowError) as error:
            assert isinstance(error, tt.errors.Error), call
            continue
        try:
            for result, value in zip(results, tt.fetch(results), strict=True):
                assert (result.dtype, result.shape) == (value.dtype, value.shape), call
        except tt.errors.Error as error:
            failures.append(f"{call}: {str(error)[:110]}")
    assert not failures, "\n".join(failures)
