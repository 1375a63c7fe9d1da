"""Each worker reads and writes its own part of one file."""

import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from teletensor._formats import parts
from teletensor.errors import DataLossError, FailedPreconditionError
from tests.support.workers import Daemon

pytestmark = pytest.mark.filterwarnings("error:.* gathers a")
RNG = np.random.default_rng(0)
ARRAYS = {
    "big": RNG.normal(size=(301, 9000)).astype(np.float32),
    "cube": RNG.integers(0, 1 << 16, (5, 3, 7)).astype(np.uint16),
    "half": RNG.normal(size=(1, 9)).astype(np.float16),
    "flags": RNG.random((6, 2)) < 0.5,
    "none": np.zeros((0, 3)),
}
NAMES = [("data",), (None, "model"), ("model", "data"), (("data", "model"),), ()]


@pytest.fixture
def folder(data_root, tmp_path):
    (path := data_root / tmp_path.name).mkdir()
    return path


def outside_view(path, tf):
    """What the format's own library reads."""
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    reader = tf.train.load_checkpoint(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in tt.fetch(found).items():
        np.testing.assert_array_equal(array, expected[name], strict=True)


@pytest.mark.long
@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("file", ["all.safetensors", "checkpoint/prefix"])
def test_a_save_is_an_ordinary_file_that_loads_in_any_layout(square, folder, tf, file, names):
    path, nest = folder / file, tt.to_device(ARRAYS, square.layout(*names))
    expected = ARRAYS | {"step": np.array(3), "turned": ARRAYS["big"].T}
    for _ in range(2):  # The second replaces the first.
        tt.save(path, nest | {"step": tt.asarray(3), "turned": nest["big"].T}, remote=True)
    assert_same(outside_view(path, tf), expected)
    assert_same(tt.load(path, remote=True), expected)
    for other, remote in zip(NAMES, (True, True, True, False, False), strict=True):
        loaded = tt.load(path, square.layout(*other), remote)
        assert loaded["cube"].layout == square.layout(*other)
        assert_same(loaded, expected)
    assert not list(path.parent.glob(".*"))


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("stored", [np.asfortranarray, np.asarray, lambda x: x.astype(">f4")])
def test_npy_files_as_numpy_writes_them(square, folder, stored, names):
    array, layout = ARRAYS["big"], square.layout(*names)
    np.save(folder / "in.npy", stored(array))
    np.savez_compressed(folder / "in.npz", x=stored(array[:40, :50]))
    x = tt.load(folder / "in.npy", remote=True, device=layout)
    tt.save(folder / "out.npy", x, remote=True)
    tt.save(folder / "own.npy", x)
    for name in ("out.npy", "own.npy"):
        np.testing.assert_array_equal(np.load(folder / name), array, strict=True)
    assert_same(tt.load(folder / "in.npz", layout, True), {"x": array[:40, :50]})


def test_reading_any_part_of_any_array(monkeypatch):
    monkeypatch.setattr(parts, "PIECE_BYTES", 64)
    monkeypatch.setattr(parts, "SHORT_RUN_BYTES", 32)
    rng = np.random.default_rng(0)
    for _ in range(500):
        shape = tuple(rng.integers(1, 7, rng.integers(5)).tolist())
        array = rng.normal(size=shape)
        part = [
            (0, n) if rng.random() < 0.5 else sorted(rng.integers(0, n + 1, 2).tolist())
            for n in shape
        ]
        out = np.empty(parts.part_shape(shape, part), order=rng.choice(["C", "F"]))

        def read(position, into, array=array):
            into[...] = array.ravel()[position : position + into.size].reshape(into.shape)

        parts.read_part(read, shape, part, out)
        np.testing.assert_array_equal(out, array[parts.key_of(part)])


@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize("file", ["all.safetensors", "prefix"])
def test_a_function_gives_each_tensor_its_layout(square, folder, file, remote):
    tt.save(folder / file, ARRAYS, remote=True)
    homes = {"big": square.layout(None, "model"), "cube": square, "half": square.devices[2]}
    asked = {}
    loaded = tt.load(
        folder / file, lambda name, shape: asked.update({name: shape}) or homes.get(name), remote
    )
    assert asked == {name: array.shape for name, array in ARRAYS.items()}
    assert [loaded["big"].layout, loaded["cube"].layout] == [homes["big"], square.layout("data")]
    assert [loaded["half"].device, loaded["flags"].device] == [homes["half"], square.devices[0]]
    assert_same(loaded, ARRAYS)


def test_what_cannot_be_written_in_parts_is_gathered_with_a_warning(square, folder):
    words, x = tt.asarray(["a", "bb", "", "d"], device=square), tt.arange(9, device=square)
    for file, nest in (("prefix", {"words": words, "x": x}), ("x.npz", {"x": x})):
        with pytest.warns(UserWarning, match="save gathers a sharded tensor of (32|72) B") as seen:
            tt.save(folder / file, nest, remote=True)
        assert len(seen) == 1
        assert_same(tt.load(folder / file, square, True), tt.fetch(nest))


def test_a_damaged_checkpoint_is_noticed_though_each_reads_a_part(square, folder):
    tt.save(folder / "prefix", {"x": tt.ones((100, 8), device=square)}, remote=True)
    with (folder / "prefix.data-00000-of-00001").open("r+b") as file:
        file.seek(3000)
        file.write(b"!")
    with pytest.raises(DataLossError, match="checksum of 'x'"):
        tt.load(folder / "prefix", square.layout(None, "model"), True)


def test_a_save_that_fails_leaves_the_old_file(square, folder):
    x = tt.arange(8.0, device=square)
    tt.save(folder / "x.npy", x, remote=True)
    broken = square.layout("data").pack([*x.shards[:2], *[tt.linalg.inv(tt.zeros((4, 4)))[0]] * 2])
    with pytest.raises(tt.errors.InvalidArgumentError, match="invert|singular"):
        tt.save(folder / "x.npy", broken, remote=True)
    assert [each.name for each in folder.iterdir()] == ["x.npy"]
    assert np.load(folder / "x.npy").tolist() == list(range(8))


@pytest.mark.long
def test_workers_that_do_not_share_the_folder_say_so(cluster, folder, tmp_path):
    name = f"{folder.name}/x.npy"
    np.save(folder / "x.npy", np.ones(8))
    with Daemon("--data-root", tmp_path) as apart:
        for addresses in (cluster, [cluster[0], apart.address], [apart.address, cluster[0]]):
            with tt.connect(addresses) as ctx:
                mesh = tt.Mesh(ctx.devices)
                with pytest.raises(
                    FailedPreconditionError, match="task:. do not share this folder"
                ):
                    tt.load(name, mesh, remote=True)
                with pytest.raises(FailedPreconditionError, match="do not share this folder"):
                    tt.save(name, tt.zeros(8, device=mesh), remote=True)
        np.save(tmp_path / name, np.zeros(8))
        different = pytest.raises(FailedPreconditionError, match="different files")
        with tt.connect([cluster[0], apart.address]) as ctx, different:
            tt.load(name, tt.Mesh(ctx.devices), remote=True)
    assert [each.name for each in folder.iterdir()] == ["x.npy"]
    assert np.load(folder / "x.npy").all()
