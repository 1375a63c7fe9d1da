import inspect
import re

import numpy as np
import pytest

import teletensor as tt
from teletensor._core.nest import leaves
from tests.array.namespace_cases import CASES, DATA_DEPENDENT_CASES, INPUTS, SIZED_CASES
from tests.numpy import cases as numpy_cases
from tests.support.ops import this_line

pytestmark = pytest.mark.usefixtures("ctx")
ALL_CASES = CASES + SIZED_CASES + DATA_DEPENDENT_CASES


def evaluate(case, xp, convert):
    used = {name: convert(INPUTS[name]) for name in re.findall(r"\w+", case) if name in INPUTS}
    with np.errstate(all="ignore"):
        return leaves(eval(case, {"xp": xp, "np": np, **used}))


def without_dimensions(array):
    """A tensor of which the client knows the rank, and no size."""
    tensor = tt.raw_ops.Identity(input=array)
    tensor._handle.shape = (None,) * array.ndim
    return tensor


def without_rank(array):
    return tt.raw_ops.Identity(input=array)


@pytest.mark.parametrize("convert", [tt.asarray, without_dimensions, without_rank])
@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: case[:48])
def test_results_are_numpys_and_nothing_waits(ctx, case, convert):
    # The worker's own limits on rank apply where the client does not know it.
    deep = convert is without_rank and "deep" in case
    actual = evaluate(case, tt, without_dimensions if deep else convert)
    promised = [each._handle.shape for each in actual]
    if convert is tt.asarray and case not in DATA_DEPENDENT_CASES:
        assert [each.shape for each in actual] == promised
    if convert is tt.asarray or (convert is without_dimensions and case not in SIZED_CASES):
        assert ctx.stats().round_trips == 0
    expected = evaluate(case.replace("np.float64(2) * t", "2 * t"), np, np.copy)
    for number, (ours, theirs) in enumerate(zip(tt.fetch(actual), expected, strict=True)):
        theirs = np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), number
        if (shape := promised[number]) is not None:
            assert all(a in (b, None) for a, b in zip(shape, ours.shape, strict=True)), number
        tolerance = 1e-5 if "t" in re.findall(r"\w+", case) else 1e-9
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)


def test_the_table_covers_the_namespace():
    # These make no tensor of tensors, and have tests of their own.
    elsewhere = """broadcast_shapes can_cast connect device fetch fetch_async finfo from_buffer
    iinfo isdtype check_gradients cond custom_gradient function grad register_gradient
    stop_gradient value_and_grad while_loop local prefetch result_type pack profile
    from_tf load load_model save dynamic_slice fori_loop scan register_nest to_device
    is_sharded open_array sliding_window_view issubdtype isscalar bitcast init_scope out_of_place
    vmap vjp jvp jacobian remat solve_triangular"""
    text = "\n".join([*ALL_CASES, *numpy_cases.CASES, *numpy_cases.OWN_CASES]).replace("np.", "xp.")
    for module, prefix in ((tt, "xp."), (tt.linalg, "xp.linalg."), (tt.fft, "xp.fft.")):
        names = [name for name, each in vars(module).items() if inspect.isfunction(each)]
        missing = {name for name in names if f"{prefix}{name}(" not in text and name[0] != "_"}
        assert missing <= set(elsewhere.split())
        assert all(getattr(module, name).__doc__ for name in names)


def test_every_step_runs_beside_its_inputs(cluster):
    with tt.connect(cluster, placement="explicit") as ctx:
        for case in ALL_CASES:
            if not re.search(r"xp\.(arange|zeros|empty|eye|linspace|fft.r?fftfreq)\(", case):
                evaluate(case, tt, lambda array: tt.asarray(array, device="/task:1"))
                assert ctx._backend.members.workers[0].link.traffic.ops == 0, case


@pytest.mark.parametrize(
    ("case", "builtin", "message"),
    [
        ("xp.sum(x, axis=2)", np.exceptions.AxisError, "sum: axis 2 is out of range for 2 dim"),
        ("x.mean(axis=(0, -2))", ValueError, "mean: .* twice"),
        ("xp.max(empty, axis=0)", ValueError, "max: there is no element"),
        ("xp.max(z)", TypeError, "max: .* real, not complex128"),
        ("x.reshape(5, -1)", ValueError, r"reshape: cannot make 12 elements, shape \(4, 3\)"),
        ("xp.concat([x, v])", ValueError, r"concat: shapes differ .*\(4, 3\) and \(3,\)"),
        ("xp.stack([])", ValueError, "stack: needs at least one"),
        ("xp.squeeze(x, axis=0)", ValueError, "squeeze: axis 0"),
        ("xp.broadcast_to(x, (3,))", ValueError, "broadcast_to: cannot broadcast"),
        ("xp.where(b, x, k)", ValueError, "where: shapes do not broadcast"),
        ("xp.zeros((2, -1))", ValueError, "zeros: .* negative"),
        ("xp.zeros(1.5)", TypeError, "zeros: .* integer"),
        ("xp.arange(0, 1, 0)", ValueError, "arange"),
        ("xp.atan2(z, z)", TypeError, "atan2: .* not complex128"),
        ("x[4]", IndexError, "index 4 is out of range for axis 0 of size 4"),
        ("x[:, [0, -4]]", IndexError, "index -4 is out of range for axis 1"),
        ("x[0, 0, 0]", IndexError, "too many indices"),
        ("x[y]", IndexError, "integer or boolean"),
        ("x[1.0]", IndexError, "not 1.0"),
        ("x[b.T]", IndexError, "mask of shape"),
        ("x[[0, 1], [0, 1, 2]]", IndexError, "do not broadcast"),
        ("x.__setitem__(0, k)", ValueError, r"cannot broadcast shape \(4,\) to \(3,\)"),
        ("len(x[0, 0])", TypeError, "no length"),
        ("xp.linalg.inv(x)", np.linalg.LinAlgError, "inv: the matrix must be square"),
        ("xp.linalg.solve(a, k)", ValueError, "solve: sizes differ"),
        ("xp.einsum('ij,ij', x, x.T)", ValueError, "einsum: the sizes for 'i' differ"),
        ("xp.einsum('ij->k', x)", ValueError, "einsum: each output label"),
        ("xp.fft.rfft(z)", TypeError, "rfft: .* real"),
        ("xp.pad(x, 1, mode='mirror')", ValueError, "pad: mode"),
        ("xp.add(x, y, v)", ValueError, r"add: cannot broadcast shape \(4, 3\) to \(3,\)"),
        ("xp.sqrt(x, out=i)", TypeError, "sqrt: cannot store float64 in an out of int16"),
        ("xp.exp(x, 2)", TypeError, "exp: out must be a tensor"),
        ("xp.hstack([x, v])", ValueError, "hstack: shapes differ"),
        ("xp.vstack([x, y], dtype=xp.int8)", TypeError, "vstack: cannot join float64"),
        ("xp.cov(t)", ValueError, "cov: needs two axes at most"),
        ("xp.cov(x, k)", ValueError, "cov: the two have 3 and 4 observations"),
        ("xp.cov(x, ddof=0.5)", ValueError, "cov: ddof"),
        ("xp.cov(x, fweights=k)", ValueError, "cov: fweights needs one number for each of 3"),
        ("xp.histogram(x, 0)", ValueError, "histogram: needs at least one bin"),
        ("xp.histogram(x, 2.5)", TypeError, "histogram: bins must be an integer"),
        ("xp.histogram(x, 'best')", ValueError, "bins must be one of"),
        ("xp.histogram(x, x)", ValueError, "histogram: bins must be a count or a vector"),
        ("xp.histogram(x, 3, (1, 0))", ValueError, "histogram: the range must be finite"),
        ("xp.histogram(x, 3, 1)", TypeError, "histogram: range must be two"),
        ("xp.histogram(t, 99, (1, 1.000001))", ValueError, "too narrow"),
        ("xp.histogram(x, weights=v)", ValueError, "histogram: weights of shape"),
        ("xp.histogram(z)", TypeError, "histogram: .* real"),
        ("xp.histogram(x, [[1], [1, 2]])", ValueError, "ragged"),
        ("xp.ogrid[0:3:0]", ValueError, "ogrid: a step cannot be 0"),
        ("xp.mgrid[1:]", TypeError, "mgrid: each index must be a slice"),
        ("xp.ndarray(2, order='K')", ValueError, "ndarray: order"),
        ("np.isnat(i)", TypeError, "isnat has no remote form"),
    ],
)
def test_mistakes_are_raised_at_the_call(ctx, case, builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        evaluate(case, tt, tt.asarray)
    assert isinstance(caught.value, tt.errors.Error)
    assert ctx.stats().round_trips == 0


@pytest.mark.parametrize(
    ("call", "builtin"),
    [
        (lambda x: (tt.linalg.cholesky(x - 2 * tt.eye(2)), this_line()), np.linalg.LinAlgError),
        (lambda x: (tt.linalg.cholesky(x * (1 + 0j)), this_line()), np.linalg.LinAlgError),
        (lambda x: (tt.linalg.inv(x), this_line()), np.linalg.LinAlgError),
        (lambda x: (tt.linalg.solve(x, x), this_line()), np.linalg.LinAlgError),
        (lambda x: (tt.linalg.svd(x * tt.nan).S, this_line()), np.linalg.LinAlgError),
        (lambda x: (x[tt.arange(3)], this_line()), IndexError),
        (lambda x: (x[tt.arange(1) - 3, 0], this_line()), IndexError),
        (lambda x: (tt.histogram(x * tt.nan)[0], this_line()), ValueError),
        (lambda x: (tt.histogram(x * 1e30)[0], this_line()), ValueError),
        (lambda x: (tt.histogram(x, [2, 1])[0], this_line()), ValueError),
        (lambda x: (tt.cov(x, aweights=[2, -1]), this_line()), ValueError),
        (lambda x: (tt.cov(x, fweights=[2, 0.5]), this_line()), TypeError),
        (lambda x: (x[x > 1].max(), this_line()), ValueError),
    ],
)
def test_what_only_the_worker_can_see_points_at_the_users_line(ctx, call, builtin):
    result, line = call(tt.ones((2, 2)))
    assert ctx.stats().round_trips == 0
    with pytest.raises(builtin, match=f"test_namespace.py:{line}") as caught:
        (result + 1).numpy()
    assert isinstance(caught.value, tt.errors.Error)
    ctx.sync()


def test_einsum_broadcasts_a_label():
    x = INPUTS["x"]
    np.testing.assert_allclose(tt.einsum("ij,ij->j", x, x[:1]), np.einsum("ij,ij->j", x, x[:1]))


def test_dtype_questions():
    assert tt.result_type(tt.int8, tt.ones(1, tt.uint8), 3) == tt.int16
    assert (tt.can_cast(tt.int8, tt.int32), tt.can_cast(tt.int8, tt.uint64)) == (True, False)
    assert tt.finfo(tt.complex64).eps == np.finfo(np.float32).eps
    assert (tt.finfo(tt.bfloat16).eps, tt.iinfo(tt.uint8).max) == (2**-7, 255)
    assert tt.isdtype(tt.uint8, ("bool", "integral"))
    assert tt.broadcast_shapes((2, 1), (None, 1, 3)) == (None, 2, 3)
    info = tt.ones(1).__array_namespace__(api_version="2025.12").__array_namespace_info__()
    assert info.default_dtypes()["real floating"] == tt.float32
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]


def test_habits():
    x = tt.asarray([[1.5, 2.5]])
    assert (x.tolist(), x[0, 1].item(), len(x), f"{x.sum():.3f}") == ([[1.5, 2.5]], 2.5, 1, "4.000")
    assert (2.5 in x, 3 in x) == (True, False)
    array = np.ones((1, 2))
    array += x
    assert array.tolist() == [[2.5, 3.5]]


def test_np_asarray_warns_once_of_a_large_tensor(recwarn):
    small, large = tt.ones(1000), tt.ones(1_000_000)
    assert [np.asarray(each).sum() for each in (small, large, large)] == [1e3, 1e6, 1e6]
    assert [(each.filename, "3.8 MiB" in str(each.message)) for each in recwarn] == [
        (__file__, True)
    ]


def test_notebook_views_escape_their_text(ctx):
    assert "&lt;b&gt;" in tt.asarray(["<b>"])._repr_html_()
    assert "(3, 2)" in tt.ones((3, 2))._repr_html_()
    assert ctx.addresses[1] in ctx._repr_html_()
