"""`load`'s `names=` and `dtype=`, and Hugging Face folders."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from teletensor.errors import (
    DataLossError,
    InvalidArgumentError,
)
from tests.support.files import assert_same, nanoseconds, strings

ARRAYS = {"w": np.linspace(-3, 300, 12).reshape(4, 3), "n": np.arange(4), "b": np.ones(4, "f")}
each_format = pytest.mark.parametrize(
    "name", ["x.safetensors", "x.npz", "x.zarr", "x.h5", "x.parquet", "ckpt"]
)


@each_format
def test_names_and_dtype(ctx, folder, remote, name):
    tt.save(path := folder / name, ARRAYS)
    for element in np.float16, ml_dtypes.bfloat16, np.int16, np.complex64:
        loaded = tt.load(path, remote=remote, names=["w", "n"], dtype=element)
        assert_same(loaded, {key: ARRAYS[key].astype(element) for key in "wn"})
    by_name = tt.load(path, remote=remote, dtype={"n": tt.uint8})
    assert_same(by_name, ARRAYS | {"n": ARRAYS["n"].astype(np.uint8)})
    with pytest.raises(InvalidArgumentError, match="'w' has the value 300.0, which dtype=int8"):
        tt.load(path, remote=remote, dtype=tt.int8)
    for options in {"names": ["n", "nn"]}, {"dtype": {"nn": float}}:
        with pytest.raises(KeyError, match="no tensor 'nn'"):
            tt.load(path, remote=remote, **options)
    with pytest.raises(InvalidArgumentError, match="skip_rows= is for CSV"):
        tt.load(path, remote=remote, skip_rows=1)


@each_format
def test_onto_a_mesh_and_into_variables(ctx, folder, name):
    tt.save(path := folder / name, ARRAYS)
    halves = {key: x.astype(np.float16) for key, x in ARRAYS.items()}
    loaded = tt.load(path, tt.Mesh(ctx.devices), dtype=tt.float16)
    assert all(map(tt.is_sharded, loaded.values()))
    assert_same(loaded, halves)
    tt.save(path, loaded)
    variables = {key: tt.Variable(np.zeros(x.shape, "f")) for key, x in ARRAYS.items()}
    tt.load(path, remote=True, into=variables, dtype=tt.float32)
    assert_same(variables, {key: x.astype("f") for key, x in halves.items()})


def test_dtype_leaves_text_and_dates_alone(ctx, folder, remote):
    np.savez(path := folder / "x.npz", n=[1], s=["é"], t=np.array(["2024"], "datetime64[D]"))
    expected = {"n": np.ones(1, "f"), "s": strings("é"), "t": nanoseconds("2024")}
    assert_same(tt.load(path, remote=remote, dtype="float32"), expected)
    with pytest.raises(InvalidArgumentError, match="cannot convert"):
        tt.load(path, remote=remote, dtype={"s": "float32"})


def test_a_missing_library_names_the_extra(ctx, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "teletensor._formats.hdf5_files", raising=False)
    with pytest.raises(ImportError, match=r"needs h5py: .*teletensor\[files\]"):
        tt.save(folder / "x.h5", 1)


@pytest.fixture
def index(folder):
    shards = {key: f"model-0000{1 + (key == 'n')}-of-00002.safetensors" for key in ARRAYS}
    for file in set(shards.values()):
        safetensors.numpy.save_file(
            {k: x for k, x in ARRAYS.items() if shards[k] == file}, folder / file
        )
    (folder / "config.json").write_text("{}")
    (path := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return path


def test_a_model_in_shards(ctx, folder, remote, index):
    for path in folder, index:
        assert_same(tt.load(path, remote=remote), ARRAYS)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert tt.open_array(folder, "w", remote)[3, 2].item() == 300
    with pytest.raises(FileNotFoundError, match="model-00002-of-00002"):
        tt.load(folder, remote=remote)


def test_a_model_in_one_file(ctx, folder, remote):
    for name in "model", "adapter":
        safetensors.numpy.save_file({name: ARRAYS["n"]}, folder / f"{name}.safetensors")
    assert list(tt.load(folder, remote=remote)) == ["model"]


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"w": "../other.safetensors"}, InvalidArgumentError, "not beside it"),
        ({"w": "model-00002-of-00002.safetensors"}, DataLossError, "has 'w', which it lacks"),
        (None, DataLossError, "corrupt"),
    ],
)
def test_a_bad_index(ctx, remote, index, files, error, message):
    index.write_text(json.dumps({"weight_map": files}))
    with pytest.raises(error, match=message):
        tt.load(index, remote=remote)
