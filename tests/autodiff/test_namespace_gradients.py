"""Every call in the namespace's table that takes floats to floats passes `check_gradients`."""

import re

import numpy as np
import pytest

import teletensor as tt
from teletensor._core.nest import leaves
from tests.array.namespace_cases import INPUTS, single_calls

pytestmark = pytest.mark.long

FLOATS = ("x", "y", "v", "z", "a", "p", "t")
# These sit on a jump, compute in 16 bits, or have a result that is not unique.
SKIPPED = ("// 0.1", "y * 0 %", "float16", "linalg.matrix_rank", "from_dlpack", "complete")
SPECIAL = """erf erfc erfinv expit logit ndtr ndtri log_ndtr gamma gammaln digamma entr dawsn spence
i0 i1e j0 k0 y1 expi"""
NN = "relu gelu sigmoid softmax log_softmax layer_norm"


def is_chosen(call):
    if any(each in call for each in SKIPPED) or not set(re.findall(r"\w+", call)) & set(FLOATS):
        return False
    with np.errstate(all="ignore"):
        results = leaves(eval(call, {"xp": np, "np": np, **INPUTS}))
    return any(each.dtype.kind in "fc" for each in results)


CALLS = [
    *filter(is_chosen, single_calls()),
    *(f"xp.special.{name}(x)" for name in SPECIAL.split()),
    *(f"xp.nn.{name}(y)" for name in NN.split()),
    "xp.special.xlogy(y, x), xp.special.gammainc(x, x + 1), xp.special.betaln(x, 2)",
    "xp.nn.cross_entropy(y, abs(k))",
    "xp.nn.max_pool2d(xp.nn.conv2d(t[None], a[:, None]), 1)",
    "assigned(x, 1, v)",
    "assigned(x, b, 0)",
    "assigned(x, (k[:2], 0), v[:2])",
    "xp.logaddexp(x, x)",
]


def assigned(x, key, value):
    x.T.T[key] = value
    return x


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[:60])
def test_gradients_match_central_differences(ctx, call):
    words = set(re.findall(r"\w+", call))
    names = [name for name in FLOATS if name in words]
    fixed = {name: tt.asarray(INPUTS[name]) for name in words & INPUTS.keys()}

    def function(*tensors):
        given = dict(zip(names, tensors, strict=True))
        if "p" in given:  # Only symmetric changes are meaningful.
            given["p"] = (given["p"] + given["p"].mT) / 2
        return eval(call, {"xp": tt, "np": np, "assigned": assigned, **fixed, **given})

    assert tt.check_gradients(function, [fixed[name] for name in names]).error < 1e-5
