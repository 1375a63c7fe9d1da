"""`save`, `load` and `CheckpointReader`, against NumPy, safetensors and TensorFlow."""

import itertools
import os
import pickle
import uuid
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from teletensor._formats import checkpoint_files, locations
from tests.support.files import assert_same
from tests.support.workers import run

ARRAYS = {
    "layers/0/w": np.arange(6, dtype=np.float32).reshape(2, 3),
    "layers/0/b": np.array([True, False, True]),
    "layers/1": np.zeros((0, 4), np.float64),
    "step": np.array(7),
    "é z": np.array([1 + 2j], np.complex64),
}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def nest():
    w, b, empty, step, z = map(tt.asarray, ARRAYS.values())
    first = namedtuple("Layer", "w b")(tt.Variable(w), b.to_device("/task:1"))
    return {"layers": [first, empty], "step": step, "é z": z, "none": None}


def read_checkpoint(tf, prefix):
    reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.ckpt-3"])
def test_others_read_what_we_save(ctx, tf, folder, tmp_path, remote, name):
    path = folder / "new" / name
    for _ in range(2):
        tt.save(path, nest(), remote=remote)
    files = sorted(os.listdir(path.parent))
    assert_same(tt.load(path, remote=remote), ARRAYS)
    if name.endswith("3"):
        assert files == [f"{name}.data-00000-of-00001", f"{name}.index"]
        (tmp_path / "link").symlink_to(path.parent)  # TensorFlow cannot take the brackets.
        assert_same(read_checkpoint(tf, tmp_path / "link" / name), ARRAYS)
    else:
        assert files == [name]
        assert_same(dict((np.load if "npz" in name else safetensors.numpy.load_file)(path)), ARRAYS)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.asfortranarray(np.arange(5_000_000, dtype=">f4").reshape(2, 1, -1)),
        np.array(3, np.float16),
        np.array([1j], ">c16"),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_numpy_layouts(ctx, folder, remote, array):
    native = array.astype(array.dtype.newbyteorder("="))
    np.save(folder / "a.npy", array)
    (np.savez_compressed if array.size < 100 else np.savez)(folder / "a.npz", x=array)
    loaded = tt.load(folder / "a.npy", remote=remote)
    assert_same({"x": loaded.numpy()}, {"x": native})
    assert_same(tt.fetch(tt.load(folder / "a.npz", remote=remote)), {"x": native})
    tt.save(folder / "b.npy", loaded, remote=remote)
    assert_same({"x": np.load(folder / "b.npy")}, {"x": native})


def test_strings_and_bfloat16(ctx, folder, remote):
    np.save(folder / "s.npy", np.array([["é", ""], ["a", "bc"]]))
    text = tt.load(folder / "s.npy", remote=remote)
    assert text.tolist() == [["é".encode(), b""], [b"a", b"bc"]]
    half = np.array([1.5, -2], ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"h": half}, folder / "h.safetensors", {"format": "np"})
    loaded = tt.load(folder / "h.safetensors", remote=remote)
    tt.save(folder / "both", {"text": text, **loaded}, remote=remote)
    assert_same(tt.load(folder / "both", remote=remote), {"text": text.numpy(), "h": half})
    with pytest.raises(ValueError, match="NumPy could not read back 'h'"):
        tt.save(folder / "h.npz", loaded, remote=remote)
    with pytest.raises(ValueError, match="cannot hold 'text'"):
        tt.save(folder / "t.safetensors", {"text": text}, remote=remote)


@pytest.mark.parametrize(("version", "sharded"), [(1, False), (1, True), (2, True)])
def test_tensorflows_checkpoints(ctx, tf, folder, tmp_path, remote, version, sharded):
    v1, table = tf.compat.v1, np.arange(30, dtype=np.float32).reshape(10, 3)
    with tf.Graph().as_default(), v1.Session() as session:
        split = v1.fixed_size_partitioner(3)
        v1.get_variable("table", (10, 3), initializer=tf.constant(table), partitioner=split)
        v1.get_variable("count", initializer=np.int64(5))
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(write_version=version, sharded=sharded)
        for step in (1, 2):
            saver.save(session, str(tmp_path / "modèle.ckpt"), step)
    for file in tmp_path.iterdir():
        file.rename(folder / file.name)
    paths = [folder, folder / "modèle.ckpt-2", folder / "checkpoint"]
    for path in paths + [f"{folder}/modèle.ckpt-1.index"] * (version == 2):
        reader = tt.CheckpointReader(path, remote=remote)
        assert reader.shapes == {"count": (), "table": (10, 3)}
        assert reader.dtypes() == {"count": tt.int64, "table": tt.float32}
        assert reader.debug_string() == "count (int64) []\ntable (float32) [10, 3]\n"
        assert reader.has_tensor("table") and not reader.has_tensor("table/part_0")
        np.testing.assert_array_equal(reader.get_tensor("table").numpy(), table)
    with pytest.raises(KeyError, match="dossier.* has no tensor 'tabel'; did you mean table"):
        reader.get_tensor("tabel")
    (folder / "checkpoint").unlink()
    with pytest.raises(ValueError, match="several checkpoints.*modèle.ckpt-1, modèle.ckpt-2"):
        tt.CheckpointReader(folder, remote=remote)


def test_into_an_object_checkpoint(ctx, tf, tmp_path):
    prefix = tf.train.Checkpoint(net={"w": tf.Variable([1.0, 2.0])}).save(str(tmp_path / "c"))
    w = tt.Variable([0.0, 0.0], "/task:1")
    tt.load(prefix, into={"net": {"w": w}})
    assert w.tolist() == [1, 2]


def test_into_names_every_mismatch_and_assigns_nothing(ctx, folder, remote):
    path = folder / "m.safetensors"
    tt.save(path, {"fine": [1.0], "shape": tt.ones(2), "dtype": 1, "extra": 1, "plain": 1.0})
    into = {name: tt.Variable(0.0) for name in ("shape", "dtype", "missing")}
    into |= {"fine": [tt.Variable(0.0)], "plain": tt.zeros(())}
    with pytest.raises(ValueError, match="m.safetensors does not fit") as caught:
        tt.load(path, remote=remote, into=into)
    named = {line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]}
    assert named == {"shape", "dtype", "missing", "extra", "plain"}
    assert float(into["fine"][0]) == 0
    with pytest.warns(UserWarning, match="not in `into`: .*extra"):
        tt.load(path, remote=remote, into={"fine": into["fine"]})
    assert float(into["fine"][0]) == 1


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.npy", "m"])
def test_damage_is_named(ctx, folder, remote, name):
    path = folder / name
    with pytest.raises(FileNotFoundError, match=f"{name}: no such file"):
        tt.load(path, remote=remote)
    tt.save(path, {"x": tt.arange(1000.0)})
    for file in list(folder.iterdir()):
        whole = file.read_bytes()
        for content in (whole[:-9], whole[:20], b"", b"\xff" * len(whole), LFS):
            file.write_bytes(content)
            cause = "git lfs pull" if content is LFS else "truncated or corrupt"
            with pytest.raises(tt.errors.DataLossError, match=f"/{name}.*{cause}"):
                tt.load(path, remote=remote)
        file.write_bytes(whole)


def test_nothing_is_unpickled(ctx, folder, remote):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "sprung"),)

    np.save(folder / "a.npy", np.array([Trap()]))
    np.savez(folder / "a.npz", x=np.array([Trap()]))
    (folder / "a.pt").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npy", "a.npz", "a.pt"):
        with pytest.raises(ValueError, match=f"{name}.* pickle"):
            tt.load(folder / name, remote=remote)
    assert not (folder / "sprung").exists()


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m"])
def test_a_failed_tensor_leaves_the_previous_file(ctx, folder, remote, name):
    tt.save(folder / name, {"a": 1.0}, remote=remote)
    files = set(folder.iterdir())
    bad = tt.take(tt.ones(3), tt.asarray([1]) + 5)
    with pytest.raises(IndexError):
        tt.save(folder / name, {"a": tt.ones(3_000_000), "b": bad}, remote=remote)
    assert tt.fetch(tt.load(folder / name)) == {"a": 1}
    assert set(folder.iterdir()) == files


def test_a_checkpoint_is_whole_after_every_step_of_saves_that_are_cut_short(ctx, tf, tmp_path):
    adopt = locations.LocalLocation.adopt
    tt.save(tmp_path / "c", {"x": tt.zeros(1)})
    last = 1
    for size, steps in enumerate(itertools.chain(*itertools.permutations(range(5), 2)), 2):
        allowed = iter(range(steps))

        def cut_short(self, file, allowed=allowed):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            adopt(self, file)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(locations.LocalLocation, "adopt", cut_short)
            try:
                tt.save(tmp_path / "c", {"x": tt.zeros(size)})
            except KeyboardInterrupt:
                assert steps < 4
        last = size if steps >= 2 else last
        assert read_checkpoint(tf, tmp_path / "c")["x"].shape == (last,)
    tt.save(tmp_path / "c", {"x": 1})
    assert len(os.listdir(tmp_path)) == 2


def test_an_index_with_many_blocks_can_bridge(ctx, tf, tmp_path):
    one = tt.ones(())
    tt.save(tmp_path / "c", {f"{uuid.uuid4().hex * 20}": one for _ in range(600)})
    index = (tmp_path / "c.index").read_bytes()
    assert len(index) > 1 << 18
    (tmp_path / "d.index").write_bytes(checkpoint_files._claiming_shards(index, 2))
    (tmp_path / "c.data-00000-of-00001").rename(tmp_path / "d.data-00000-of-00002")
    assert list(read_checkpoint(tf, tmp_path / "d").values()) == [1] * 600


@pytest.mark.parametrize("name", ["big.safetensors", "big.npz", "big"])
@pytest.mark.parametrize("place", ["", "disk/a/", "ram://a/", "memory://bucket/in/b/"])
def test_remote_data_stays_off_the_link(ctx, place, name):
    before = ctx.stats()
    for value in (1.0, 2.0):
        tt.save(place + name, {"x": tt.full(1_000_000, value)}, remote=True)
    assert float(tt.load(place + name, remote=True)["x"].mean()) == 2
    after = ctx.stats()
    assert after.bytes_sent - before.bytes_sent < 20_000
    assert after.bytes_received - before.bytes_received < 20_000


def test_paths_stay_inside(ctx, folder, tmp_path, mounted):
    np.save(tmp_path / "secret.npy", 1)
    tt.save(tmp_path / "c", 1)
    for inside in (folder, mounted):
        (inside / "out.npy").symlink_to(tmp_path / "secret.npy")
        (inside / "c.index").symlink_to(tmp_path / "c.index")
    paths = [tmp_path / "secret.npy", "../x.npy", folder / "out.npy", folder / "c", "disk/out.npy"]
    paths += ["disk/c", "ram/../x.npy", "memory://bucket/x.npy", "http://127.0.0.1:1/x.npy"]
    for path in [*paths, "simplecache::memory://bucket/../../../x.npy"]:
        with pytest.raises(PermissionError):
            tt.load(path, remote=True)
    with pytest.raises(PermissionError, match="outside"):
        tt.save(tmp_path / "x.npy", 1, remote=True)
    with pytest.raises(PermissionError, match="no --data-root"):
        tt.load("x.npy", "/task:1", remote=True)


def test_a_clients_own_uri(ctx):
    for name in ("x.npz", "x"):
        tt.save(f"memory://own/{name}", {"x": tt.ones(2)})
        assert tt.load(f"memory://own/{name}")["x"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="nowhere://x.npy"):
        tt.load("nowhere://x.npy")


@pytest.mark.long
def test_inspect(ctx, cluster, folder):
    for name, flags in (("m.npz", []), ("m", ["--cluster", cluster[0], "--remote"])):
        tt.save(folder / name, {"w\x1b": tt.ones((2, 3)), "step": 1})
        lines = run("inspect", folder / name, *flags).stdout.splitlines()
        assert [" ".join(line.split()) for line in lines[:2]] == [
            "step int64 ()",
            r"w\x1b float32 (2, 3)",
        ]
    missing = run("inspect", folder / "absent")
    assert (missing.returncode, missing.stderr.count("\n")) == (1, 1)
    assert "absent: no such file" in missing.stderr


def test_an_optimizers_state_is_checked(ctx, folder):
    pair = namedtuple("Pair", "params state")(tt.Variable([1.0]), tt.Variable(2.0))
    (optimizer := tt.optim.SGD(momentum=0.9)).apply([tt.ones(1)], [pair.params])
    tt.save(folder / "c", {"pair": pair, "opt": optimizer})
    assert set(tt.load(folder / "c")) == {"pair/params", "pair/state", "opt/0/velocity"}
    with pytest.raises(ValueError, match="opt/0/velocity: no state of this optimizer"):
        tt.load(folder / "c", into={"pair": pair, "opt": tt.optim.Adam().state})
    with pytest.warns(UserWarning, match="no state for 'new/'"):
        tt.load(folder / "c", into={"pair": pair, "opt": optimizer, "new": tt.optim.Adam()})


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m"])
def test_a_reader_never_mixes_two_saves(ctx, folder, remote, name):
    tt.save(folder / name, {"a": 1})
    reader = tt.CheckpointReader(folder / name, remote=remote)
    tt.save(folder / name, {"a": 2})
    with pytest.raises(tt.errors.AbortedError, match="has been replaced"):
        reader.get_tensor("a")


def test_a_folder_means_its_latest_save(ctx, tf, tmp_path):
    for step, name in enumerate(("b", "é", "a", "b.index")):
        tt.save(tmp_path / name, {"step": step})
        assert int(tt.load(tmp_path)["step"]) == step
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "b")
