"""Meshes and layouts, and everything that takes one."""

import copy
import re

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import InvalidArgumentError
from tests.support.workers import eventually, live

pytestmark = pytest.mark.filterwarnings("error:.* gathers a")
DATA = np.arange(35.0).reshape(7, 5)


def shapes(x):
    return [each.shape for each in x.shards]


def test_a_mesh_splits_the_first_dimension_and_is_the_device(ctx, mesh):
    x = tt.asarray(DATA, device=mesh)
    assert (mesh.axes, mesh.devices) == ({"x": 3}, ctx.devices)
    assert (x.shape, x.device, x.layout) == ((7, 5), mesh, mesh.layout("x"))
    assert (x.layout.mesh, x.layout.names) == (mesh, ("x",))
    assert [each.device for each in x.shards] == ctx.devices
    for shard, block in zip(x.shards, np.array_split(DATA, 3), strict=True):
        np.testing.assert_array_equal(shard.numpy(), block)
    assert [tt.is_sharded(y) for y in (x, x.sum(), x.shards[0], DATA)] == [True, True, False, False]
    assert not hasattr(x.shards[0], "layout")
    assert tt.Mesh(ctx.devices) is mesh is copy.deepcopy(mesh)
    assert mesh.layout("x", None) == mesh.layout("x") != mesh.layout()
    assert tt.asarray(x.T, device=x.device, copy=False).layout == mesh.layout(None, "x")
    assert tt.zeros((), device=x.device).layout == mesh.layout()


def test_two_axes(square):
    x = tt.asarray(DATA, device=square.layout("data", "model"))
    assert shapes(x) == [(4, 3), (4, 2), (3, 3), (3, 2)]
    assert shapes(x.to_device(square.layout(None, "data"))) == [(7, 3), (7, 3), (7, 2), (7, 2)]
    assert shapes(x.to_device(square.layout(("data", "model")))) == [(2, 5)] * 3 + [(1, 5)]
    assert shapes(tt.ones((1, 5), device=square)) == [(1, 5), (1, 5), (0, 5), (0, 5)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: m.layout("y"), "no axis 'y'; its axes are 'x'"),
        (lambda m: m.layout(0), "no axis 0"),
        (lambda m: m.layout("x", "x"), "only one dimension"),
        (lambda m: tt.Mesh(m.devices, {"a": 2, "b": 2}), "multiply to 4, but there are 3 devices"),
        (lambda m: tt.Mesh(m.devices, {"a": -1, "b": -3}), "at least 1"),
        (lambda m: tt.Mesh(m.devices, ["a"]), "gives each name a size"),
        (lambda m: tt.Mesh([]), "one or more"),
        (lambda m: tt.Mesh(m.devices[0]), "a list of devices"),
        (lambda m: tt.Mesh(m.devices[:1] * 2), "listed twice"),
        (lambda m: tt.Mesh([m]), "not a worker's device"),
        (lambda m: tt.ones(4, device=m.layout(None, "x")), r"shape \(4,\) lacks"),
        (lambda m: tt.ones(4, device=m) + tt.ones(4, device=tt.Mesh(m.devices[:2])), "two meshes"),
        (lambda m: m.layout("x").pack([DATA]), "each of 3 devices"),
        (lambda m: m.layout("x").pack([DATA, DATA, DATA.T]), "do not fit together"),
        (lambda m: m.layout().pack([DATA, DATA, DATA[1:]]), "do not fit together"),
        (lambda m: m.layout("x").pack([DATA, DATA, DATA > 0]), "dtypes differ"),
    ],
)
def test_mistakes_are_errors_at_the_call(mesh, make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make(mesh)


def test_shards_pack_again_at_any_sizes(mesh):
    x = tt.asarray(DATA, device=mesh.layout(None, "x"))
    np.testing.assert_array_equal(x.layout.pack([each * 2 for each in x.shards]).numpy(), DATA * 2)
    uneven = mesh.layout("x").pack([DATA[:6], DATA[6:6], DATA[6:]])
    assert shapes(uneven + 1) == [(6, 5), (0, 5), (1, 5)]
    np.testing.assert_array_equal((uneven + x).numpy(), DATA * 2)
    assert shapes(uneven.to_device(uneven.layout)) == [(3, 5), (2, 5), (2, 5)]


def test_all_that_takes_a_device_takes_a_layout(wide_ctx, square):
    layout, rng = square.layout("model", "data"), tt.random.default_rng(0)
    ordinary = tt.asarray(DATA)
    made = [
        tt.asarray(DATA, device=layout),
        tt.asarray(ordinary, tt.float32, layout),
        tt.asarray([ordinary[0], ordinary[1]], device=layout),
        ordinary.astype(tt.int8, device=layout),
        ordinary.to_device(layout),
        *tt.to_device([DATA, ordinary], layout),
        *(make((7, 5), device=layout) for make in (tt.zeros, tt.ones, tt.empty)),
        tt.full((7, 5), 2, device=layout),
        tt.eye(7, 5, device=layout),
        tt.ones_like(ordinary, device=layout),
        tt.zeros_like(ordinary.to_device(layout)),
        tt.Variable(DATA, layout),
        copy.deepcopy(tt.Variable(ordinary.to_device(layout))),
        rng.normal(size=(7, 5), device=layout),
        tt.random.default_rng(0, device=layout).integers(9, size=(7, 5)),
        next(tt.prefetch([{"x": DATA}], layout))["x"],
    ]
    with tt.device(layout):
        made += [tt.asarray(DATA), tt.zeros((7, 5)), rng.random((7, 5)), ordinary + 1]
        made.append(tt.Variable(DATA))
        assert tt.arange(5).layout == tt.linspace(0, 1, 5).layout == square.layout("model")
    assert [x.layout for x in made] == [layout] * len(made)
    assert ordinary.to_device(square).layout == square.layout("data")
    back = made[0].to_device(square.devices[3])
    assert not tt.is_sharded(back)
    other = made[0].to_device(tt.Mesh(square.devices[1:]))
    for each in (back, other, made[0].to_device(wide_ctx.host_device), np.asarray(made[0])):
        np.testing.assert_array_equal(np.asarray(each), DATA)


@pytest.mark.parametrize("dtype", [tt.float16, tt.bfloat16, tt.float32, tt.float64])
@pytest.mark.parametrize("shape", [(7, 5), (1, 3, 11), (1500, 1501)])
def test_a_seed_gives_the_same_numbers_in_every_layout(square, dtype, shape):
    def draws(device):
        rng = tt.random.default_rng(7, device=device)
        made = [rng.normal(1, 2, shape, dtype=dtype), rng.random(shape, dtype)]
        return tt.fetch([*made, rng.integers(-5, 9, shape), rng.permutation(shape[-1])])

    expected = draws(None)
    last = square.layout(*[None] * (len(shape) - 1), ("model", "data"))
    for device in (square, square.layout(), square.layout("model", "data"), last):
        for ours, theirs in zip(draws(device), expected, strict=True):
            np.testing.assert_array_equal(ours.view(np.uint8), theirs.view(np.uint8))


@pytest.mark.parametrize("shape", [(7, 5), (2000,), (300, 400), (20, 30, 2), (3, 0), ()])
def test_printing_shows_the_values_and_the_layout(mesh, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    x, plain = tt.asarray(array, device=mesh), tt.asarray(array)
    layout = "Mesh({'x': 3}).layout('x')" if shape else "Mesh({'x': 3}).layout()"
    assert repr(x) == repr(plain).replace(f'device="{plain.device}"', f"layout={layout}")


def test_a_notebook_draws_the_blocks(ctx):
    mesh = tt.Mesh(ctx.devices, {"<b>": 3})
    x = tt.asarray(DATA, device=mesh.layout(None, "<b>"))
    (row,) = re.findall(r"<tr><td style.*</tr>", x._repr_html_())
    cells = re.findall(r">(\[.*?\])<br>(.*?)</td>", row)
    assert cells == [
        *zip(["[0:7, 0:2]", "[0:7, 2:4]", "[0:7, 4:5]"], map(str, ctx.devices), strict=True)
    ]
    assert "<b>" not in x._repr_html_()
    assert "<InvalidIndexError" in repr(x.T[tt.asarray([9]) + 0])


def test_a_gather_warns_with_the_function_the_size_and_the_line(mesh):
    matrix = np.eye(32) * 2
    x = tt.asarray(matrix, device=mesh)

    def invert(x):
        return tt.linalg.inv(x)

    for function in (invert, invert, tt.function(invert)):
        with pytest.warns(UserWarning, match=r"inv .* gathers a sharded tensor of 8.0 KiB") as seen:
            inverse = function(x)
        lines = [(each.filename, each.lineno) for each in seen]
        assert lines == [(__file__, invert.__code__.co_firstlineno + 1)]
        np.testing.assert_allclose(inverse.numpy(), np.linalg.inv(matrix))
    with pytest.warns(UserWarning, match="gathers"), tt.device(mesh.devices[0]):
        x + 1


def test_explicit_placement_forbids_gathers_and_allows_the_rest(cluster):
    with tt.connect(cluster, placement="explicit") as ctx:
        mesh = tt.Mesh(ctx.devices)
        x, w = tt.asarray(DATA, device=mesh), tt.asarray(DATA.T, device=ctx.devices[1])
        square = tt.function(lambda x: tt.sort(x[1:] - x[:-1] ** 2, axis=0) @ w)(x)
        np.testing.assert_allclose(
            square.numpy(), np.sort(DATA[1:] - DATA[:-1] ** 2, axis=0) @ DATA.T
        )
        with pytest.raises(InvalidArgumentError, match=r'det .* placement="explicit" forbids'):
            tt.linalg.det(x @ w)
        assert float(tt.linalg.det((x @ w).to_device(mesh.layout()))) == pytest.approx(0)


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "complex64",
    ],
)
def test_every_dtype_gives_what_one_device_does(mesh, dtype):
    dtype, rng = getattr(tt, dtype), np.random.default_rng(0)
    plain = tt.asarray(rng.integers(0, 4, (600, 4))).astype(dtype)
    rows = rng.integers(0, 600, 50)

    def program(x):
        y = x.copy()
        y[rows], y[1:-1:3] = x[:50], x[5]
        made = [
            y,
            x.sum(0),
            x.prod(0),
            x.mean(),
            x.any(0),
            x.T @ x,
            tt.cumsum(x, 0),
            x[rows],
            x[::-1],
        ]
        made += [x[x != 0], tt.sort(x[:, 0]), tt.argsort(x, axis=0), tt.concat([x, y]), x.T.ravel()]
        return made if dtype is tt.complex64 else [*made, x.max(0), x.argmin(0), x.argmax()]

    for ours, theirs in zip(
        *map(tt.fetch, map(program, (plain.to_device(mesh), plain))), strict=True
    ):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(
            ours.astype(complex), theirs.astype(complex), rtol=1e-6 if dtype.itemsize > 2 else 1e-2
        )


def test_strings_and_signed_zeros_cross_unchanged(mesh):
    words = tt.asarray(["a", "", "bc", "d"], device=mesh)
    assert (words[[3, 0]] + words[1:3]).tolist() == [b"d", b"abc"]
    assert np.signbit(tt.asarray([0.0, -0.0, 1], device=mesh)[[1, 0]].numpy()).tolist() == [1, 0]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("kind", ["distinct", "few", "equal", "ordered"])
def test_a_long_sort_is_stable_and_stays_even(square, kind, descending):
    rng, size = np.random.default_rng(0), 200_001
    array = {
        "distinct": rng.normal(size=size),
        "few": rng.choice([np.nan, -0.0, 0.0, 1, -np.inf], size),
        "equal": np.ones(size),
        "ordered": np.arange(size, 0.0, -1),
    }[kind]
    plain, x = tt.asarray(array), tt.asarray(array, device=square.layout(("data", "model")))
    for function in (tt.sort, tt.argsort):
        ours, theirs = function(x, descending=descending), function(plain, descending=descending)
        assert shapes(ours) == shapes(x)
        assert ours.numpy().tobytes() == theirs.numpy().tobytes()


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shape", [(40, 6), (7, 6), (2, 9, 3)])
@pytest.mark.parametrize("names", [("data",), ("model", "data"), (None, "model")])
def test_qr_and_svd_of_a_tall_matrix(square, shape, names, full):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    array, columns = real + 1j * imaginary, shape[-1]
    x = tt.asarray(array, device=square.layout(*[None] * (len(shape) - 2), *names))
    q, r = tt.fetch(tt.linalg.qr(x, "complete" if full else "reduced"))
    u, s, vh = tt.fetch(tt.linalg.svd(x, full))
    wide = tt.fetch(tt.linalg.svd(x.mT, False))
    np.testing.assert_allclose(q @ r, array, atol=1e-12)
    np.testing.assert_allclose(
        abs(r), abs(np.linalg.qr(array, "complete" if full else "reduced").R), atol=1e-12
    )
    np.testing.assert_allclose(u[..., :columns] * s[..., None, :] @ vh, array, atol=1e-12)
    np.testing.assert_allclose(wide.U * wide.S[..., None, :] @ wide.Vh, array.mT, atol=1e-12)
    np.testing.assert_allclose(tt.linalg.svdvals(x).numpy(), np.linalg.svdvals(array))
    for basis in (q, u):
        assert basis.shape == (*shape[:-1], shape[-2] if full else columns)
        np.testing.assert_allclose(basis.conj().mT @ basis - np.eye(basis.shape[-1]), 0, atol=1e-12)


def test_a_bad_index_is_an_error_and_its_write_is_undone(ctx, mesh):
    x, bad = tt.asarray(DATA, device=mesh), tt.asarray([0, 7], device=mesh) + 0
    with pytest.raises(IndexError, match="out of range"):
        x[bad].numpy()
    for target in (x, tt.Variable(x)):
        target[bad] = -1
        with pytest.raises(IndexError, match="out of range"):
            ctx.sync()
        np.testing.assert_array_equal(target.numpy(), DATA)
    with pytest.raises(IndexError, match="out of range"):
        x[bad[1]].numpy()
    for fail in (lambda: x // 0.0 + x.astype(tt.int32) // 0, tt.function(lambda: x[bad])):
        with pytest.raises(InvalidArgumentError):
            fail().numpy()
    ctx.sync()  # Each failed on several devices, and has been raised as one error.


def test_a_profile_has_each_workers_ops_at_the_programs_line(mesh):
    x = tt.asarray(DATA, device=mesh)
    with tt.profile() as profile:
        tt.tanh(x).sum().numpy()
    assert "test_mesh.py" in str(profile)
    assert "Tanh" in str(profile)


def test_nothing_waits_and_all_is_freed(ctx, cluster, mesh):
    before = live(cluster)
    x = tt.asarray(DATA, device=mesh)
    y = tt.cumsum((x - x.mean(0)).T @ x[::-1], axis=0)[[1, 2]].reshape(-1)
    assert ctx.stats().round_trips == 0
    y.numpy()
    del x, y
    eventually(lambda: ctx.sync() or live(cluster) == before)


@pytest.mark.parametrize("rank", range(3))
def test_a_value_made_once_is_replicated_when_needed(ctx, mesh, rank):
    device = mesh.devices[rank]
    x = tt.ones(5, device=mesh.layout()) * tt.arange(5.0, device=device)
    assert x.layout == mesh.layout()
    np.testing.assert_array_equal((tt.asarray(DATA, device=mesh) * x).numpy(), DATA * np.arange(5))
    x[tt.arange(2, device=device) + 6] = 5.0
    with pytest.raises(IndexError):
        ctx.sync()
    assert [each.tolist() for each in x.shards] == [[0, 1, 2, 3, 4]] * 3


def test_a_write_that_one_blocks_data_fails_is_undone_in_all(ctx, mesh):
    x = tt.asarray([2, 2, 2], device=mesh)
    x **= tt.asarray([3, 3, 0], device=mesh) - 1
    with pytest.raises(InvalidArgumentError, match="negative"):
        ctx.sync()
    assert x.tolist() == [2, 2, 2]


def test_partial_results_do_not_overflow_where_the_whole_does_not(mesh):
    row = tt.asarray(np.repeat(np.float16([100, -100]), 3000)[None], device=mesh.layout(None, "x"))
    ones = np.ones((6000, 1), np.float16)
    assert (row @ ones).tolist() == tt.einsum("ij,jk", row, ones).tolist() == [[0]]
    assert not tt.cumulative_prod(tt.arange(200.0, device=mesh)).numpy().any()
    x = tt.asarray(DATA + 1, device=mesh)
    backwards = tt.raw_ops.Cumprod(x=x, axis=0, reverse=True).numpy()
    np.testing.assert_array_equal(backwards, np.cumprod(DATA[::-1] + 1, axis=0)[::-1])
    assert int(tt.raw_ops.Mean(input=tt.full(5, 100, tt.int8, device=mesh), axis=0)) == 100


def test_putting_a_sharded_tensor_in_one_place_is_a_gather(ctx, mesh):
    x, total = tt.asarray(DATA, device=mesh), tt.zeros((7, 5), tt.float64)
    with pytest.warns(UserWarning, match="gathers a sharded tensor of 280 B"):
        total += x
    with pytest.warns(UserWarning, match="publish gathers a sharded tensor of 280 B"):
        ctx.publish("sharded", x)
    for each in (total, ctx.lookup("sharded")):
        np.testing.assert_array_equal(each.numpy(), DATA)
    ctx.unpublish("sharded")
    assert tt.random.default_rng(0).normal(x, 1.0).layout == x.layout
