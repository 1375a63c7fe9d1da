"""Every file either loads or is refused for its true cause, and one bad tensor fails alone."""

import gzip
import io
import json
import pickle
import warnings
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors

import teletensor as tt
from teletensor._remote.cluster.requests import ask
from tests.support.workers import run

pytestmark = pytest.mark.usefixtures("ctx")


def npy(array, version=None):
    with warnings.catch_warnings(action="ignore"):  # That only newer NumPys read it.
        np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def hdf5(**options):
    with h5py.File(file := io.BytesIO(), "w", **options) as root:
        root["x"] = np.ones(3)
    return file.getvalue()


def refusal(call, *args, **options):
    with pytest.raises(tt.errors.Error) as caught:
        call(*args, **options)
    assert "truncated" not in str(caught.value) and "corrupt" not in str(caught.value)
    return str(caught.value)


def test_every_layout_and_version_loads(folder, remote):
    numbers = np.arange(6).reshape(2, 3)
    arrays = [numbers.astype(order + code) for code in "?bhilBHILefdFD" for order in "<>"]
    arrays += [numbers.T, np.zeros((0, 3), order="F"), np.zeros((1,) * 40), np.array(b"a")]
    arrays += [np.array([["é", ""], ["a", "bc"]], code).T for code in ("<U2", ">U2")]
    arrays += [np.array("é"), np.array([], "U1"), np.ndarray(2, "S0"), np.ndarray(2, "U0")]
    for version in ((1, 0), (2, 0), (3, 0)):
        members = {f"{n}.npy": npy(each, version) for n, each in enumerate(arrays)}
        (folder / "a.npz").write_bytes(zipped(members))
        loaded = tt.fetch(tt.load(folder / "a.npz", remote=remote))
        for found, array in zip(loaded.values(), arrays, strict=True):
            expected = np.strings.encode(array) if array.dtype.kind == "U" else array
            assert (found.shape, found.tolist()) == (array.shape, expected.tolist())


NO_TENSORS = [
    (np.zeros(2, "i4,f8"), "structured"),
    (np.zeros(2, [("温度", "f4", 2)]), "structured"),
    (np.zeros(2, [(f"field{n}", "f4") for n in range(5000)]), "structured"),
    (np.zeros(2, "i4,O"), "pickled"),
    (np.array([1, "a"], object), "pickled"),
    (np.array(["a", "b"], "T"), "pickled"),
    (np.zeros(2, ml_dtypes.bfloat16), "bfloat16"),
    (np.zeros(2, ml_dtypes.float8_e5m2), "safetensors"),
    *[(np.zeros(2, code), "long double") for code in "gG" if np.dtype("g").itemsize > 8],
]


def test_an_array_that_can_be_no_tensor_says_why_and_fails_alone(folder, remote):
    for array, cause in NO_TENSORS:
        (folder / "a.npy").write_bytes(npy(array))
        assert cause in refusal(tt.load, folder / "a.npy", remote=remote)
        members = {"bad.npy": npy(array), "good.npy": npy(np.ones(1)), "notes.txt": "hello"}
        (folder / "a.npz").write_bytes(zipped(members))
        reader = tt.CheckpointReader(folder / "a.npz", remote)
        assert reader.shapes == {"good": (1,), "bad": (2,), "notes.txt": None}
        assert reader.get_tensor("good").tolist() == [1]
        assert cause in refusal(reader.get_tensor, "bad")
        assert "not a NumPy array" in refusal(reader.get_tensor, "notes.txt")
    np.save(folder / "a.npy", np.array(["\ud800"]))
    assert "not Unicode" in refusal(tt.load, folder / "a.npy", remote=remote)


OTHER_KINDS = [
    ("m.onnx", b"\x08\x0e\x12\x07pytorch:3\n\x0c\n\x01x\x12\x01y", "ONNX"),
    ("m.nc", b"CDF\x01" + bytes(28), "NetCDF's classic format"),
    ("m.bin", zipped({"m/data.pkl": b"", "m/version": b"3"}), "PyTorch"),
    ("m.bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch"),
    *[("m.dat", pickle.dumps({"a": [1]}, protocol), "pickle") for protocol in (2, 3, 4, 5)],
    ("m.gguf", b"GGUF\x03\0\0\0" + bytes(16), "GGUF"),
    ("m.tflite", b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
    ("m.gz", gzip.compress(npy(np.ones(1))), "gzip"),
    ("m.zip", zipped({"a.csv": "1"}), "zip file with no .npy"),
    ("m.html", b"<!DOCTYPE html><title>Sign in</title>", "web page"),
    ("m.pt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
]


def test_other_kinds_are_named_whatever_the_file_is_called(folder, remote):
    for own_name, content, kind in OTHER_KINDS:
        for name in (own_name, "m.safetensors", "m.npy", "m.npz", "m.h5", "m.parquet", "m"):
            (folder / name).write_bytes(content)
            message = refusal(tt.load, folder / name, remote=remote)
            assert kind in message and "Keras" not in message
        assert kind in refusal(tt.load_model, folder / own_name, remote=remote)


def test_hdf5_is_read_whatever_the_file_is_called(folder, remote):
    for name in ("m.npy", "m.csv", "m"):
        (folder / name).write_bytes(hdf5(userblock_size=1024))
        assert tt.load(folder / name, remote=remote)["x"].tolist() == [1, 1, 1]
    assert "HDF5 file, which tt.load reads" in refusal(tt.load_model, folder / "m", remote=remote)


def test_an_unknown_kind_is_not_called_damaged(folder, remote):
    np.savetxt(folder / "text.npy", [1, 2])
    assert "is a text file" in refusal(tt.load, folder / "text.npy", remote=remote)
    for name in ("raw.npy", "raw.safetensors", "raw.bin"):
        np.arange(1.0, 99).tofile(folder / name)
        assert f"{name} is not a" in refusal(tt.load, folder / name, remote=remote)


def test_keras_files_are_known_by_their_content(tf, folder):
    model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
    for name in ("m.keras", "m.h5", "m.weights.h5"):
        (model.save_weights if "weights" in name else model.save)(folder / name)
        message = refusal(tt.load_model, (folder / name).rename(folder / "m"))
        assert "Keras's own format" in message
        assert ("load_weights" in message) == ("weights" in name)
    assert tt.load(folder / "m")["layers/dense/vars/0"].shape == (2, 1)


def test_a_checkpoint_may_hold_the_bytes_of_any_file(folder, remote):
    tt.save(folder / "c", np.frombuffer(content := hdf5(), np.uint8))
    for path in (folder / "c", folder / "c.data-00000-of-00001"):
        assert tt.load(path, remote=remote)["tensor"].numpy().tobytes() == content


def write_safetensors(path, **tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data := data + content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.fixture
def mixed(folder):
    write_safetensors(
        path := folder / "m.safetensors",
        scale=("F8_E8M0", [2], b"\x7f\x80"),
        w=("I8", [2], b"\x01\x02"),
        six=("F6_E2M3", [4], bytes(3)),
    )
    return path


def test_a_dtype_that_tensorflow_lacks_fails_alone(mixed, remote):
    with pytest.warns(UserWarning, match="'scale' has dtype F8_E8M0.*1 more"):
        loaded = tt.load(mixed, remote=remote)
    assert {name: each.tolist() for name, each in loaded.items()} == {"w": [1, 2]}
    assert "F6_E2M3" in refusal(loaded.__getitem__, "six")
    with pytest.raises(KeyError):
        loaded["absent"]

    reader = tt.CheckpointReader(mixed, remote)
    assert reader.has_tensor("scale") and reader.dtypes["scale"] == "F8_E8M0"
    assert "F8_E8M0" in refusal(reader.get_tensor, "scale")

    w = tt.Variable([0, 0], dtype=tt.int8)
    into = {"w": w, "scale": tt.Variable([0.0, 0.0])}
    assert "F8_E8M0" in refusal(tt.load, mixed, remote=remote, into=into)
    assert w.tolist() == [0, 0]
    with pytest.warns(UserWarning, match="not in `into`: scale, six"):
        tt.load(mixed, remote=remote, into={"w": w})
    assert w.tolist() == [1, 2]


def test_a_client_that_cannot_list_such_a_tensor_gets_the_error(ctx, mixed):
    assert "F8_E8M0" in refusal(ask, ctx.default_device, "File.Open", path=str(mixed))


def test_inspect_lists_such_a_tensor(mixed):
    lines = [" ".join(line.split()) for line in run("inspect", mixed).stdout.splitlines()]
    assert lines[:3] == [
        "scale F8_E8M0 (2,) cannot be loaded",
        "six F6_E2M3 (4,) cannot be loaded",
        "w int8 (2,)",
    ]


def test_the_narrow_floats_that_tensorflow_has(folder, remote):
    pairs = np.random.default_rng(0).bytes(4_500_000)  # More than one piece.
    stored = {
        "a": ("F8_E4M3FNUZ", [2], b"\x40\xc8"),
        "b": ("F8_E5M2FNUZ", [2], b"\x40\xc4"),
        "c": ("F4", [2, 2], b"\x21\x9f"),
        "d": ("F4", [2 * len(pairs)], pairs),
    }
    write_safetensors(folder / "in.safetensors", **stored)
    loaded = tt.load(folder / "in.safetensors", remote=remote)
    values = [loaded[name].tolist() for name in "abc"]
    assert values == [[1, -2], [1, -2], [[0.5, 1], [-6, -0.5]]]
    tt.save(folder / "out.safetensors", loaded, remote=remote)
    written = safetensors.deserialize((folder / "out.safetensors").read_bytes())
    assert {name: (x["dtype"], x["shape"], x["data"]) for name, x in written} == stored
    odd = np.zeros(3, ml_dtypes.float4_e2m1fn)
    assert "in pairs" in refusal(tt.save, folder / "odd.safetensors", odd, remote=remote)


def test_an_index_is_called_corrupt_only_if_it_is_a_checkpoints(ctx, tmp_path):
    (tmp_path / "search.index").write_bytes(b"IxF2" + bytes(range(200)))
    with pytest.raises(tt.errors.Error, match="not a TensorFlow checkpoint's index") as caught:
        tt.load(tmp_path / "search.index")
    assert "corrupt" not in str(caught.value)
    tt.save(tmp_path / "run", {"x": 1})
    (index := tmp_path / "run.index").write_bytes(index.read_bytes()[:-9])
    with pytest.raises(tt.errors.Error, match="corrupt"):
        tt.load(tmp_path / "run")
